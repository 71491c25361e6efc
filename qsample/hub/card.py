"""The model card of a published bundle."""

import json
from dataclasses import asdict

from qsample.bundle import Manifest
from qsample.hub.contents import hub_id

CARD = "README.md"
_SOURCE_CARD = "SOURCE_MODEL_CARD.md"


def model_card(manifest: Manifest, repo: str) -> str:
    source, base, is_model = manifest.source, hub_id(manifest.source), manifest.kind == "model"
    facts = {
        "library_name": "qsample",
        "license": source and source.license,
        "base_model": base,
        "base_model_relation": base and manifest.options.quantize and "quantized",
        "pipeline_tag": is_model and "text-generation",
        "tags": ["qsample", "onnx"],
    }
    lines = ["---", *(f"{name}: {json.dumps(value)}" for name, value in facts.items() if value), "---", ""]
    lines += [f"# {repo.rpartition('/')[2]}", ""]
    what = "a token sampler" if manifest.kind == "sampler" else "a language model and its sampler"
    lines += [f"A qsample bundle: {what} as one ONNX graph. `qsample.json` lists its inputs and outputs."]
    if source and base:
        lines += [f"It was exported from [{base}](https://huggingface.co/{base}) at revision `{source.revision}`."]
    lines += ["", "## Running it", "", "```sh"]
    if is_model:
        lines += [f'qsample generate --model {repo} --prompt "Once upon a time" --max-tokens 32', "```", ""]
        lines += ["```python", "from qsample import LLM", "", f'llm = LLM("{repo}")', "```"]
    else:
        lines += [f"hf download {repo} --local-dir bundle", "```"]
    options = asdict(manifest.options) | {"max_context": manifest.max_context, "vocab_size": manifest.vocab_size}
    lines += ["", "## Export options", "", "| Option | Value |", "|---|---|"]
    lines += [f"| `{name}` | {value} |" for name, value in options.items() if value is not None]
    if source:
        stated = f"`{source.license}`" if source.license else "not stated in its card"
        lines += ["", "## Licence", "", f"The source model's terms apply to this bundle. Its licence is {stated}."]
        terms = [name for name in manifest.files if name.startswith(("LICEN", "NOTICE", "USE_POLICY", _SOURCE_CARD))]
        lines += ["", *(f"- [{name}]({name})" for name in terms)] if terms else []
    return "\n".join(lines) + "\n"
