import shutil

import pytest
import torch
import transformers

from qsample import LLM, SamplingParams, export
from tests.checkpoints import SMALL


def random_rows(count, width=None):
    """A thousand rows at random scales, since drawing every number would take longer than the export."""
    rows = torch.rand(1009, width or 1, dtype=torch.bfloat16).sub_(0.5)[torch.arange(count) % 1009]
    return rows.mul_(torch.rand(count, 1)).squeeze(1)


@pytest.mark.large
def test_weights_over_two_gibibytes_export_move_and_give_the_same_ids(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 140_000, "hidden_size": 2048, "num_hidden_layers": 1, "initializer_range": 0.02}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL | sizes))
    tensors = {name: random_rows(*p.shape) for name, p in model.state_dict().items()}
    model.load_state_dict(tensors, assign=True)
    model.save_pretrained(tmp_path / "model", max_shard_size="600MB")
    del model, tensors

    moved = shutil.move(export(tmp_path / "model", tmp_path / "out"), tmp_path / "moved")
    assert (moved / "model.weights").stat().st_size > 2**31
    (done,) = LLM(moved, slots=1).generate([[139_999, 5]], SamplingParams(temperature=0, max_tokens=4, min_tokens=4))
    source = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    expected = source.generate(torch.tensor([[139_999, 5]]), do_sample=False, min_new_tokens=4, max_new_tokens=4)
    assert done.token_ids == expected[0, 2:].tolist()
    shutil.rmtree(tmp_path)
