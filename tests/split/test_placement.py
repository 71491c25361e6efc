"""Where ranks go on a cluster of several machines, from what Ray says of them."""

import pytest

from qsample import QsampleError
from qsample.backends.split.actors import Seat, reservations, visible_gpus


def test_stages_on_cpus_take_the_machines_in_turn_and_leave_a_head_without_cpus_alone():
    machines = [{"node:a": 1, "node:__internal_head__": 1}, {"node:b": 1, "CPU": 64}, {"node:c": 1, "CPU": 2}]
    assert [list(each) for each in reservations(machines, 6, 2, False)] == [["node:b"], ["node:c"], ["node:b"]]


def test_stages_may_share_a_gpu_and_shards_may_not():
    machines = [{"CPU": 8, "GPU": 1}, {"CPU": 8, "GPU": 1}]
    assert reservations(machines, 4, 1, True) == [{"GPU": 0.5}] * 4
    with pytest.raises(QsampleError, match="4 ranks, and the cluster has 2 GPUs"):
        reservations(machines, 4, 2, True)


def test_a_shard_sees_no_gpu_of_another_machine():
    stage = [Seat("a", "", ["0"]), Seat("a", "", ["3"]), Seat("b", "", ["1"])]
    assert [visible_gpus(seat, stage) for seat in stage] == [["0", "3"], ["3", "0"], ["1"]]
