"""The collectives of shards on CPUs, through torch's Gloo."""

import socket
from datetime import timedelta
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import distributed

from qsample.backends import Group

PATIENCE = timedelta(minutes=5)  # for a shard that is alive, and late


def invite(host: str) -> tuple[tuple[str, int], object]:
    """Open a meeting place on `host` alone. Returns its address, and what to keep until the shards have met."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    store = distributed.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return (host, port), store


class Gloo:
    def __init__(self, group: Group) -> None:
        """Join the group, which waits for the other shards."""
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()  # the only way to name an address, and not an interface
        options._devices, options._timeout = [gloo.create_device(hostname=group.host)], PATIENCE
        host, port = group.invitation
        store = distributed.TCPStore(host, port, timeout=PATIENCE)
        self._group, self._size = gloo(store, group.shard, group.size, options), group.size

    def all_gather(self, x: np.ndarray) -> np.ndarray:
        """Join every shard's `x` along the first axis."""
        return self._of_all(x).reshape(-1, *x.shape[1:])

    def all_reduce(self, x: np.ndarray) -> np.ndarray:
        """Sum in the shards' order. Gloo's own sum takes its order from an element's place, and so from the batch."""
        return reduce(np.add, self._of_all(x))

    def _of_all(self, x: np.ndarray) -> np.ndarray:
        gathered = np.empty((self._size, *x.shape), x.dtype)
        self._group.allgather([list(torch.from_numpy(gathered))], [torch.from_numpy(x)]).wait()
        return gathered
