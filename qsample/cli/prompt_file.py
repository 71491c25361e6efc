"""The requests in a `--input` file. A record's columns that are sampling parameters override the flags."""

from collections.abc import Sequence

import click

from qsample.errors import QsampleError, at
from qsample.limits import MAX_CHARACTERS
from qsample.text.prompts import Prompt, Record, read_prompts
from qsample.text.prompts.parameters import (
    could_number_rows,
    is_meant_as_a_parameter,
    parameter_of,
    read_parameters,
    thousands_marks,
)


def read_records(
    path: str, column: str | None, chosen: Sequence[str] | None, *, may_have_both: bool = False
) -> list[Record]:
    """Read a file, and say what was taken from it. Only the `chosen` parameters are, if the user has named any.

    If a record `may_have_both` a prompt and messages, as many a published dataset's does, its prompt is taken.
    """
    found = read_prompts(path, column)
    columns = list(dict.fromkeys(name for prompt in found.prompts for name in prompt.others))
    taken = [
        name for name in columns if (is_meant_as_a_parameter(name) if chosen is None else parameter_of(name) in chosen)
    ]
    if missing := set(chosen or ()) - set(map(parameter_of, taken)):
        raise QsampleError(f"--parameters names {min(missing)}, and {path} has no values for it")
    cells = [{name: prompt.others[name] for name in taken if name in prompt.others} for prompt in found.prompts]
    marks, records = {name: thousands_marks(cells, name) for name in taken}, []
    for prompt, own in zip(found.prompts, cells, strict=True):
        with at(prompt.where):
            _check(prompt, may_have_both or column is not None)
            if chosen is None and (name := next((name for name in own if _is_other_data(name, own[name])), None)):
                others = ",".join(str(parameter_of(each)) for each in taken if each != name) or "none"
                raise QsampleError(f"the column {name} is not that parameter. To ignore it, add --parameters {others}.")
            records.append(Record(prompt.where, prompt.value, read_parameters(own, marks)))
    if chosen is None and could_number_rows([record.parameters.get("n") for record in records]):
        others = ",".join(name for name in map(parameter_of, taken) if name and name != "n")
        raise QsampleError(
            f"{path}: the column n could number the rows, or give each prompt's number of samples. To ignore it, add "
            f"--parameters {others or 'none'}. To take it, add --parameters {f'n,{others}'.rstrip(',')}."
        )
    click.echo(found, err=True)
    if taken:
        click.echo(f"These are taken as sampling parameters: {', '.join(taken)}", err=True)
    if ignored := [name for name in columns if name not in taken]:
        click.echo(f"These are ignored: {', '.join(ignored):.200}", err=True)
    return records


def _is_other_data(column: str, value: object) -> bool:
    """Whether a cell shows that its column only happens to have the name of `extra` or `grammar`."""
    name = parameter_of(column)
    if name == "extra" and isinstance(value, dict):
        return not all(isinstance(each, int | float | None) for each in value.values())
    return bool(str(value or "").strip()) and (name == "extra" or (name == "grammar" and ":" not in str(value)))


def _check(prompt: Prompt, may_have_both: bool) -> None:
    if len(prompt.value) > MAX_CHARACTERS:  # before the model is loaded
        raise QsampleError(f"a prompt may have {MAX_CHARACTERS} characters, and this has {len(prompt.value)}")
    if not may_have_both and "messages" in prompt.others:
        raise QsampleError('give exactly one of "prompt" and "messages", or choose with --column')
