"""Write a module's ONNX graph by running its `forward` on symbols in place of tensors.

`torch.onnx.export` (2.13) spends half a minute retracing the sampler's control flow, then fails on a `Loop` inside a
`Loop`. It does export the step without control flow, and a test holds that export and this one equal.

What cannot be lowered exactly raises `LoweringError`. The graph assumes that no dynamic axis is empty. Where ONNX
leaves a choice to the runtime, so does the graph: the order of ties in `topk`, and whether a maximum skips NaN.
"""

from qsample.exporter.recorder.model import Recordable, declare, record
from qsample.exporter.recorder.symbol import LoweringError

__all__ = ["LoweringError", "Recordable", "declare", "record"]
