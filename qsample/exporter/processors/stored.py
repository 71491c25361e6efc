"""A bundle's processors as a torch module, for the eager sampler. It runs their graph, since a bundle has no code."""

import numpy as np
import torch
from torch import Tensor

from qsample.backends.onnxruntime.processors import ProcessorGraph
from qsample.bundle import Bundle
from qsample.nn.processor import GraphOfChain


class Stored(GraphOfChain):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle.manifest.processing)
        self._graph = ProcessorGraph(bundle)

    def forward(self, logits: Tensor, recent: Tensor, **settings: Tensor) -> Tensor:
        rows, tokens = logits.cpu().numpy(), recent.cpu().numpy()
        columns, result = {name: each.cpu().numpy() for name, each in settings.items()}, np.empty_like(rows)
        for row, out in enumerate(result):
            self._graph.run(rows[row], tokens[row], {name: each[row] for name, each in columns.items()}, out)
        return torch.from_numpy(result).to(logits.device)
