import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qsample import SamplingParams
from qsample.runtime.flat_scheduler import FlatScheduler
from qsample.runtime.images import Images, Tile
from qsample.runtime.request import Request
from qsample.runtime.row_scheduler import PREFILL_BUDGET, RowScheduler


@given(st.lists(st.tuples(st.integers(1, 700), st.integers(1, 9)), max_size=20), st.integers(1, 6))
def test_slots_stay_full_and_contiguous_and_running_requests_never_stall(sizes, slots):
    scheduler = RowScheduler(slots, 256)
    requests = [Request([0] * n, n, SamplingParams(), 0, frozenset(), n + new) for n, new in sizes]
    for request in requests:
        scheduler.waiting.add(request)
    while unfinished := [request for request in requests if not request.finish_reason]:
        list(scheduler.refill())
        assert set(scheduler.live.values()) == set(unfinished[:slots])
        decoding = {request: request.generated for request in scheduler.live.values() if request.generated}
        fed = 0
        for rows, counts in scheduler.runs():
            assert max(counts) <= 256
            fed += sum(counts)
            for slot, count in zip(rows, counts, strict=True):
                request = scheduler.live[slot]
                request.fed += count
                if count and request.fed == len(request.tokens):
                    request.append(1)
        assert 0 < fed < PREFILL_BUDGET + 256 + slots
        assert all(request.generated == before + 1 for request, before in decoding.items())
    assert [request.generated for request in requests] == [new for _, new in sizes]


@pytest.mark.parametrize("phase", [False, True])
def test_an_image_that_needs_a_whole_chunk_gets_one_among_other_prompts(phase):
    def request(length):
        return Request([0] * length, length, SamplingParams(), 0, frozenset(), length + 1)

    scheduler, with_image = FlatScheduler(3), request(2000)
    with_image.images = Images([Tile(0, 256, None, 0, np.zeros(1))], are_whole=True)
    scheduler.live, scheduler.ready, scheduler._oldest_is_next = {0: with_image}, [0, 1, 2], phase
    for _ in range(4):
        for slot, length in ((1, 20), (2, 600)):
            if slot not in scheduler.live or scheduler.live[slot].pending <= 256:
                scheduler.live[slot] = request(length)
        for rows, counts in scheduler.runs():
            for slot, count in zip(rows, counts, strict=True):
                scheduler.live[slot].fed += count
    assert with_image.fed >= 256
