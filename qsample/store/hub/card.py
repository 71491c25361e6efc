"""The model card of a published bundle, and the front matter of a dataset's card."""

import re
from urllib.parse import quote

from huggingface_hub import DatasetCard, DatasetCardData, ModelCard, ModelCardData, RepoCard

from qsample.bundle import Manifest
from qsample.bundle.earlier_formats import with_retired_options
from qsample.options import stored
from qsample.store.hub.contents import hub_id

CARD = "README.md"
_TERMS = ("LICEN", "NOTICE", "USE_POLICY", "SOURCE_MODEL_CARD.md")  # how the names of a bundle's legal files begin
_PIPELINES = {"model": "text-generation", "speech": "automatic-speech-recognition"}
_TEMPLATE = "---\n{{ card_data }}\n---\n\n{{ text }}"


def is_bare(card: str) -> bool:
    """Whether a card has settings at most, like the one that the Hub's own form starts a repo with."""
    has_settings = card.lstrip().startswith("---")  # RepoCard logs a warning if there are none
    text = RepoCard(card).text if has_settings else card
    return not text.strip()


def dataset_card(text: str, data_files: str) -> str:
    """A dataset's card. `data_files` is the pattern by which `datasets.load_dataset` finds the rows."""
    config = {"config_name": "default", "data_files": [{"split": "train", "path": data_files}]}
    data = DatasetCardData(configs=[config], tags=["synthetic"])
    return str(DatasetCard.from_template(data, template_str=_TEMPLATE, text=text))


def model_card(manifest: Manifest, repo: str) -> str:
    base_model = hub_id(manifest.source)
    data = ModelCardData(
        library_name="qsample",
        license=manifest.source.license if manifest.source else None,
        base_model=base_model,
        base_model_relation="quantized" if base_model and manifest.options.quantize else None,
        pipeline_tag=_PIPELINES.get(manifest.kind),
        tags=["qsample", "onnx"],
    )
    sections = [_introduction(manifest, repo), _usage(manifest, repo), _options(manifest), _licence(manifest)]
    text = "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"
    return str(ModelCard.from_template(data, template_str=_TEMPLATE, text=text))


def _introduction(manifest: Manifest, repo: str) -> list[str]:
    what = "a token sampler" if manifest.kind == "sampler" else "a language model and its sampler"
    lines = [
        f"# {repo.rpartition('/')[2]}",
        "",
        f"A qsample bundle: {what} as one ONNX graph. `qsample.json` lists its inputs and outputs.",
    ]
    base_model = hub_id(manifest.source)
    if manifest.source and base_model:
        link = f"[{base_model}](https://huggingface.co/{base_model})"
        lines.append(f"It was exported from {link} at revision {as_code(str(manifest.source.revision))}.")
    return lines


def _usage(manifest: Manifest, repo: str) -> list[str]:
    if manifest.kind == "speech":
        return ["## Running it", "", "```sh", f"qsample transcribe --model {repo} recording.wav", "```"]
    if manifest.kind != "model":
        return ["## Running it", "", "```sh", f"hf download {repo} --local-dir bundle", "```"]
    command = f'qsample generate --model {repo} --prompt "Once upon a time" --max-tokens 32'
    program = f'from qsample import LLM\n\nllm = LLM("{repo}")'
    return ["## Running it", "", "```sh", command, "```", "", "```python", program, "```"]


def _options(manifest: Manifest) -> list[str]:
    options = with_retired_options(stored(manifest.options), manifest)
    options |= {"target": ", ".join(manifest.options.targets), "vocab_size": manifest.vocab_size}
    options["processors"] = ", ".join([*manifest.processing.own, *manifest.processing.built_in]) or None
    options["source_scheme"] = manifest.weights.scheme if manifest.weights else None
    rows = [f"| `{name}` | {as_code(str(value))} |" for name, value in options.items() if value is not None]
    return ["## Export options", "", "| Option | Value |", "|---|---|", *rows]


def _licence(manifest: Manifest) -> list[str]:
    if manifest.source is None:
        return []
    stated = as_code(manifest.source.license) if manifest.source.license else "not stated in its card"
    lines = ["## Licence", "", f"The source model's terms apply to this bundle. Its licence is {stated}."]
    links = [f"- [{as_code(name)}]({quote(name)})" for name in manifest.files if name.startswith(_TERMS)]
    return [*lines, "", *links] if links else lines


def as_code(text: str) -> str:
    """Markdown that shows `text` as it is, even in a table's cell."""
    fence = "`" * max([2, *(len(run) + 1 for run in re.findall("`+", text))])
    return "{0} {1} {0}".format(fence, " ".join(text.splitlines()).replace("|", "\\|"))
