"""The exported torch modules, run eagerly on the source checkpoint: the reference that graphs are compared with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from qsample.backends import Arrays, Setup, Step
from qsample.backends.host import free_memory
from qsample.backends.runner import returned_ports
from qsample.backends.state import ArrayBackend
from qsample.bundle import Bundle
from qsample.bundle.layout import Layout, row_shape
from qsample.errors import QsampleError, first_line
from qsample.exporter.modules import remake_sampler
from qsample.nn.scorer import Scorer
from qsample.signature import TARGET_IDS


class TorchBackend(ArrayBackend):
    device = "cpu"

    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        manifest, slots = bundle.manifest, setup.slots
        if manifest.speech is not None:
            raise QsampleError("the torch back ends run text models only", field="backend")
        self.layout = Layout(manifest.signature.state)
        self.threads, self.outputs = setup.threads, returned_ports(manifest.signature, manifest.vocab_size, setup)
        self.check_fits(slots)
        sampler = remake_sampler(bundle)
        self.module: torch.nn.Module = sampler
        if manifest.source is not None:
            from qsample.exporter.source import reload_lm

            self.module = reload_lm(manifest, sampler)
        self.module.to(self.device)
        self.can_score, self._scorer = manifest.source is not None, Scorer(manifest.vocab_size, manifest.num_valid)
        self.check_fits(slots)  # again, now that the weights have taken their share
        self.state = {
            port.name: torch.zeros(slots, *row_shape(port), dtype=getattr(torch, port.dtype), device=self.device)
            for port in self.layout.ports
        }

    def check_fits(self, slots: int) -> None:
        self.layout.check_fits(slots, free_memory(), "host")

    def bind(self, rows: range, inputs: Arrays) -> Step:
        state = {port.name: self.rows(port, rows) for port in self.layout.ports}

        @torch.no_grad()
        def step(moving: Arrays) -> Arrays:
            if self.threads:
                torch.set_num_threads(self.threads)
            fed = {name: torch.tensor(array, device=self.device) for name, array in {**inputs, **moving}.items()}
            scores = self._scores(fed, state) if TARGET_IDS in fed else {}
            results = self.module(fed | state)
            for port in self.layout.ports:
                if results[port.output] is not state[port.name]:
                    state[port.name].copy_(results[port.output])
            wanted = {port.name: results[port.name] for port in self.outputs} | scores
            return {name: tensor.cpu().numpy() for name, tensor in wanted.items()}

        return step

    def _scores(self, fed: dict[str, torch.Tensor], state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Score the targets, by a forward pass of their own that keeps the logits of every position."""
        lm: Any = self.module
        ids, caches = fed["input_ids"], [state[port.name].clone() for port in lm.cache_ports]
        every = torch.arange(ids.shape[1], device=self.device).expand_as(ids)
        return self._scorer(
            fed | {"logits": lm.decoder(ids, fed["start_position"], fed["num_tokens"], every, caches)[0]}
        )

    def set_history(self, slot: int, history: Sequence[np.ndarray]) -> None:
        super().set_history(slot, [torch.from_numpy(row) for row in history])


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
        self.layout.check_fits(slots, torch.cuda.mem_get_info(self.device)[0] + cached, "GPU")
