"""However far a host lets a token see ahead, it sees only its own run."""

import numpy as np

from qsample import SamplingParams
from qsample.backends import Setup
from qsample.bundle import Bundle
from qsample.runtime.batch import Batch
from qsample.runtime.request import Request
from qsample.signature import IMAGE_EMBEDDINGS, IMAGE_REMAINING

LENGTH = 140  # more than a page


def test_a_count_that_is_out_of_range_reaches_no_other_memory(vision_bundle):
    batch, random = Batch("native", Bundle(vision_bundle("gemma3")), Setup(2)), np.random.default_rng(0)
    embeddings = random.standard_normal((LENGTH, 64), np.float32)

    def best_logprobs(remaining):
        for slot in range(2):
            batch.restart(slot)
            batch.admit(slot, Request([], 1, SamplingParams(logprobs=1), 0, frozenset(), 0))
        given = {IMAGE_EMBEDDINGS: embeddings, IMAGE_REMAINING: np.resize(np.float32(remaining), (LENGTH, 1))}
        return batch.run(range(2), [[5] * LENGTH, [6, 7, 8]], by_token={0: given})["top_logprobs"].tolist()

    whole, other = best_logprobs(range(LENGTH, 0, -1))
    assert best_logprobs([1])[0] != whole
    assert best_logprobs([1e30, np.inf]) == [whole, other]
    assert best_logprobs([np.nan, 200, -3, 0.5, 2])[1] == other
