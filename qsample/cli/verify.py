"""`qsample verify`."""

from typing import Any

import click

from qsample.backends import check_settings
from qsample.backends.caching import Caching
from qsample.cli import options
from qsample.cli.export_flags import on_demand


@click.command()
@options.model
@options.runtime
@options.kv_cache
@click.option("--source", "checkpoint", help="The checkpoint to compare with.  [default: the one the bundle names]")
@click.option("--text", metavar="FILE", help="Text to score.  [default: built-in English prose]")
@click.option("--tokens", type=click.IntRange(16, 8192), default=1024, show_default=True, help="Most tokens to score.")
@click.option("--max-kl", type=click.FloatRange(0), help="Largest mean KL that passes.  [default: by precision]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the table.")
@on_demand
def verify(model: str, as_json: bool, kv_cache: str | None, export_options: dict[str, Any], **arguments: Any) -> None:
    """Compare a bundle with its source checkpoint. The exit status is 1 if any check fails."""
    check_settings(arguments["backend"], 1, arguments["threads"], arguments["device"])  # before a long export

    from qsample.bundle import SPEECH
    from qsample.runtime.runner import TEXT, bundle_for

    base = export_options.pop("base", None) if arguments["checkpoint"] else None  # it is then that of --source
    bundle = bundle_for(model, arguments["backend"], export_options, kinds=(*TEXT, SPEECH))

    from qsample.verify import checks

    report = checks.verify(
        bundle, **arguments, base=base, cache=Caching(export_options.get("max_context"), kv_cache), progress=True
    )
    click.echo(report.as_json() if as_json else report.as_table())
    raise SystemExit(0 if report.passed else 1)
