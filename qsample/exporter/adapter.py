"""Merge a PEFT LoRA adapter into its base."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qsample.errors import QsampleError
from qsample.store.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint


def check_adapter(checkpoint: Checkpoint) -> None:
    if checkpoint.adapter is None:
        return
    kind = checkpoint.read_json(ADAPTER_CONFIG).get("peft_type")
    if kind != "LORA":
        raise QsampleError(f"{checkpoint.name} has an adapter of the type {kind!r:.40}, and only LoRA can be merged")
    if find_spec("peft") is None:
        raise QsampleError(f"{checkpoint.name} has a LoRA adapter, and merging it needs peft: install the extra `lora`")


@contextmanager
def without_adapter(checkpoint: Checkpoint) -> Iterator[Path]:
    """The base's folder. transformers would load an adapter in it or not, by what is installed."""
    if checkpoint.adapter != checkpoint.folder:
        yield checkpoint.folder
        return
    with tempfile.TemporaryDirectory() as links:
        for path in checkpoint.folder.iterdir():
            if path.name not in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                (Path(links) / path.name).symlink_to(path)
        yield Path(links)


def merged(model: Any, folder: Path) -> Any:
    import peft

    adapted = peft.PeftModel(model, peft.LoraConfig.from_pretrained(str(folder)))
    report = adapted.load_adapter(str(folder), "default", torch_device="cpu")
    if strays := [*report.missing_keys, *report.unexpected_keys]:
        raise ValueError(f"its adapter does not fit its base in {len(strays)} weights, such as {strays[0]}")
    return adapted.merge_and_unload(safe_merge=True)
