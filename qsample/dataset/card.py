"""The dataset card, which also tells `datasets.load_dataset` where the shards are."""

import json

from qsample.dataset.plan import Settings

_TEXT = """---
configs:
- config_name: default
  data_files:
  - split: train
    path: data/*.parquet
tags:
- synthetic
---

# Samples from {model}

A language model wrote every row, through `qsample dataset`. The model's own terms may apply to its output.

Row `id` was drawn with the seed {seed} + `id`, and starts from {start}. `token_ids` and `text` are the output alone.
`tokens` is the length of `token_ids`, which includes the token that ended the sample.

| Setting | Value |
|---|---|
{rows}
"""


def card(settings: Settings) -> str:
    start = "prompt number `prompt_index`" if "prompts" in settings else "the BOS token"
    values = {name: json.dumps(value, ensure_ascii=False).replace("|", "\\|") for name, value in settings.items()}
    rows = "\n".join(f"| {name} | `` {value} `` |" for name, value in values.items())
    return _TEXT.format(model=settings["model"], seed=settings["seed"], start=start, rows=rows)
