"""The log-probabilities of given tokens, at every position of a step."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.functional import pad

from qsample.limits import TOP_LOGPROBS
from qsample.nn.filters import INF
from qsample.nn.shortlist import top
from qsample.signature import TARGET_IDS, scorer_signature


class Scorer(nn.Module):
    def __init__(self, vocab_size: int, num_valid: int) -> None:
        super().__init__()
        self.vocab_size, self.num_valid = vocab_size, num_valid
        self.signature = scorer_signature(vocab_size)

    def forward(self, inputs: Mapping[str, Tensor], lanes: int = 1) -> dict[str, Tensor]:
        raw = inputs["logits"]  # [B, S, V]
        valid = raw[..., : self.num_valid] if self.num_valid < self.vocab_size else raw
        best, ids = top(valid, min(TOP_LOGPROBS, self.num_valid))
        ids, peak = ids.int(), best[..., :1]
        normaliser = (raw - peak).exp().sum(-1, keepdim=True).log() + peak
        if (spare := TOP_LOGPROBS - self.num_valid) > 0:
            ids, best = pad(ids, (0, spare), value=-1), pad(best, (0, spare), value=-INF)
        of_target = raw.gather(-1, inputs[TARGET_IDS][..., None].long()) - normaliser
        return {"target_logprobs": of_target[..., 0], "scored_ids": ids, "scored_logprobs": best - normaliser}
