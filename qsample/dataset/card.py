"""The dataset card, which also tells `datasets.load_dataset` where the shards are."""

import json
from typing import Any

from qsample.store.hub.card import as_code, dataset_card

_TEXT = """\
# Samples from {model}

A language model wrote every row, through `qsample dataset`. The model's own terms may apply to its output.

Each row was drawn with its own `seed`, and starts from {start}. `token_ids` and `text` are the output alone.
`tokens` is the length of `token_ids`, which includes the token that ended the sample. A sample that failed has the
`finish_reason` `error`.

| Setting | Value |
|---|---|
{rows}
"""


def card(settings: dict[str, Any], data_files: str) -> str:
    start = "prompt number `prompt_index`" if "prompts" in settings else "the BOS token"
    rows = "\n".join(
        f"| {name} | {as_code(json.dumps(value, ensure_ascii=False))} |" for name, value in settings.items()
    )
    text = _TEXT.format(model=as_code(settings["model"]), start=start, rows=rows)
    return dataset_card(text, data_files)
