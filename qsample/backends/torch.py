"""The exported torch modules, run eagerly on the source checkpoint: the reference that graphs are compared with."""

from collections.abc import Sequence

import numpy as np
import torch

from qsample.backends import Arrays, Setup, Step
from qsample.backends.host import check_fits, free_memory, output_ports
from qsample.bundle import Bundle
from qsample.errors import QsampleError, first_line
from qsample.exporter.modules import make_sampler
from qsample.signature import HISTORY


class TorchBackend:
    device = "cpu"

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        manifest, slots = bundle.manifest, setup.slots
        self.signature, self.threads, self.outputs = manifest.signature, setup.threads, output_ports(manifest, setup)
        self.check_fits(slots)
        sampler = make_sampler(manifest.vocab_size, manifest.num_valid, manifest.options)
        self.module: torch.nn.Module = sampler
        if manifest.source is not None:
            from qsample.exporter.source import reload_lm

            self.module = reload_lm(manifest, sampler)
        self.module.to(self.device)
        self.check_fits(slots)  # again, now that the weights have taken their share
        self.state = {
            port.name: torch.zeros(
                slots, *map(int, port.shape[1:]), dtype=getattr(torch, port.dtype), device=self.device
            )
            for port in self.signature.state
        }

    def check_fits(self, slots: int) -> None:
        check_fits(self.signature.state, slots, free_memory(), "host")

    def bind(self, rows: range, inputs: Arrays) -> Step:
        state = {name: tensor[rows.start : rows.stop] for name, tensor in self.state.items()}

        @torch.no_grad()
        def step(moving: Arrays) -> Arrays:
            if self.threads:
                torch.set_num_threads(self.threads)
            fed = {name: torch.tensor(array, device=self.device) for name, array in {**inputs, **moving}.items()}
            results = self.module(fed | state)
            for port in self.signature.state:
                if results[port.output] is not state[port.name]:
                    state[port.name].copy_(results[port.output])
            return {port.name: results[port.name].cpu().numpy() for port in self.outputs}

        return step

    def copy(self, source: int, target: int, length: int) -> None:
        for tensor in self.state.values():
            tensor[target] = tensor[source]

    def set_history(self, slot: int, history: Sequence[np.ndarray]) -> None:
        for name, row in zip(HISTORY, history, strict=True):
            self.state[name][slot] = torch.from_numpy(row)

    def clear(self, slot: int) -> None:
        for tensor in self.state.values():
            tensor[slot] = 0


class TorchCudaBackend(TorchBackend):
    device = "cuda:0"  # by number, since each thread has its own current device

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        if not torch.cuda.is_available():
            reason = "sees no NVIDIA GPU" if torch.version.cuda else "was built without CUDA"
            raise QsampleError(f"the torch-cuda back end needs CUDA, and torch {torch.__version__} {reason}")
        try:
            super().__init__(bundle, setup)
        except torch.OutOfMemoryError as error:
            raise QsampleError(f"{bundle.path} does not fit in GPU memory: {first_line(error)}") from error

    def check_fits(self, slots: int) -> None:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        check_fits(self.signature.state, slots, torch.cuda.mem_get_info(self.device)[0] + cached, "GPU")
