"""SmolLM2-135M cut to two layers, for tests that need its real widths, weights and vocabulary but not its depth."""

import transformers
from filelock import FileLock

from qsample.store.checkpoint import find


def shallow_smollm2(shared):
    """The checkpoint's folder, which is written once a run."""
    folder = shared / "checkpoint-shallow-smollm2"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            source = find("smollm2").folder
            transformers.AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=2).save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder
