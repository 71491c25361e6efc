import pytest
import torch
from torch import nn

import qsample
from qsample import LLM, QsampleError, SamplingParams
from tests.checkpoints import byte_tokenizer
from tests.processors.cases import NoEcho


class Cached(nn.Module):
    """It averages the embeddings so far, which it keeps as a cache. Its weight is named as an input of the sampler."""

    def __init__(self):
        super().__init__()
        self.temperature, self.dropout = nn.Parameter(torch.randn(259, 259)), nn.Dropout(0.5)

    def forward(self, ids, past):
        present = torch.cat([past, self.temperature[ids][:, None]], 2)
        return self.dropout(present.mean((1, 2))), present


class Frozen(nn.Module):
    def forward(self, ids):
        return torch.ones(int(ids.shape[1]), 9) * ids[..., None]


def test_a_decoder_with_a_cache_of_its_own(tmp_path):
    torch.manual_seed(0)
    decoder, tokenizer = Cached(), byte_tokenizer()
    out = qsample.attach(
        decoder,
        tmp_path / "out",
        max_context=32,
        tokenizer=tokenizer,
        args=(torch.ones(2, 3, dtype=torch.int64), torch.randn(2, 1, 4, 259)),
        dynamic_shapes=({0: "batch", 1: "sequence"}, {0: "batch", 2: "past"}),
        input_names=["input_ids", "past_key_values.0.key"],
        output_names=["logits", "present.0.key"],
        processors=[NoEcho(), "dry"],
    )
    assert decoder.dropout.training and list(tmp_path.iterdir()) == [out]
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in out.iterdir())
    (done,) = LLM(out).generate("Hello", SamplingParams(temperature=0, max_tokens=9, ignore_eos=True))
    ids = tokenizer.encode("Hello")
    for _ in range(9):
        ids.append(int(decoder.temperature[ids].mean(0).argmax()))
    assert list(done.token_ids) == ids[-9:]

    params = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True, extra={"echo_penalty": 5})
    ids = ids[:-9]
    for _ in range(9):
        ids.append(int(NoEcho()(decoder.temperature[ids].mean(0)[None], torch.tensor([ids[-3:]]), 5).argmax()))
    assert list(LLM(out).generate("Hello", params)[0].token_ids) == ids[-9:] != list(done.token_ids)


def test_a_frozen_axis_is_reported_with_its_line(tmp_path):
    line = Frozen.forward.__code__.co_firstlineno + 1
    with pytest.raises(QsampleError, match=rf"froze .* at 5.*test_own_decoder.py, line {line}\)"):
        qsample.attach(Frozen(), tmp_path / "out", max_context=32)
    with pytest.raises(QsampleError, match=r"fails on its example inputs .*'past'"):
        qsample.attach(Cached(), tmp_path / "out", max_context=32)
    with pytest.raises(QsampleError, match="needs max_context"):
        qsample.attach(Frozen(), tmp_path / "out")
    assert not list(tmp_path.iterdir())
