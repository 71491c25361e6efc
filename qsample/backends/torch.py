"""The exported torch modules, run eagerly on the source checkpoint: the reference that graphs are compared with."""

import torch

from qsample.backends import Arrays, Setup, Step
from qsample.backends.host import check_fits, free_memory, output_ports
from qsample.bundle import Bundle
from qsample.exporter.modules import make_sampler


class TorchBackend:
    def __init__(self, bundle: Bundle, setup: Setup) -> None:
        manifest, slots = bundle.manifest, setup.slots
        self.signature, self.threads, self.outputs = manifest.signature, setup.threads, output_ports(manifest, setup)
        check_fits(self.signature.state, slots, free_memory(), "host")
        sampler = make_sampler(manifest.vocab_size, manifest.num_valid, manifest.options)
        self.module: torch.nn.Module = sampler
        if manifest.source is not None:
            from qsample.exporter.source import reload_lm

            self.module = reload_lm(manifest, sampler)
        self.state = {
            port.name: torch.zeros(slots, *map(int, port.shape[1:]), dtype=getattr(torch, port.dtype))
            for port in self.signature.state
        }

    def bind(self, rows: range, inputs: Arrays) -> Step:
        state = {name: tensor[rows.start : rows.stop] for name, tensor in self.state.items()}

        @torch.no_grad()
        def step(moving: Arrays) -> Arrays:
            if self.threads:
                torch.set_num_threads(self.threads)
            results = self.module({name: torch.tensor(array) for name, array in {**inputs, **moving}.items()} | state)
            for port in self.signature.state:
                if results[port.output] is not state[port.name]:
                    state[port.name].copy_(results[port.output])
            return {port.name: results[port.name].numpy() for port in self.outputs}

        return step

    def copy(self, source: int, target: int, length: int) -> None:
        for tensor in self.state.values():
            tensor[target] = tensor[source]

    def clear(self, slot: int) -> None:
        for tensor in self.state.values():
            tensor[slot] = 0
