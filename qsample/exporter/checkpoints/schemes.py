"""Tell how a checkpoint is quantized, and refuse by name what qsample does not read."""

from collections.abc import Callable
from typing import Any

import msgspec

from qsample.errors import QsampleError, first_line
from qsample.exporter.checkpoints import awq, bitsandbytes, compressed_tensors, fp8, gptq, modelopt
from qsample.exporter.checkpoints.gguf.tensors import read_tensors
from qsample.exporter.checkpoints.layers import Scheme, check_plain, open_files, read_layers
from qsample.exporter.checkpoints.stored import StoredWeights
from qsample.store.checkpoint import Checkpoint

# By `quant_method`: the settings that matter, and what makes a scheme of them or raises ValueError.
_METHODS: dict[str, tuple[type, Callable[[Any], Scheme]]] = {
    "awq": (awq.Settings, awq.scheme),
    "bitsandbytes": (bitsandbytes.Settings, bitsandbytes.scheme),
    "compressed-tensors": (compressed_tensors.Settings, compressed_tensors.scheme),
    "fp8": (fp8.Settings, fp8.scheme),
    "gptq": (gptq.Settings, gptq.scheme),
    "modelopt": (modelopt.Settings, modelopt.scheme),
}
_ADVICE = "Name the checkpoint that it was made from."


def open_weights(checkpoint: Checkpoint) -> StoredWeights | None:
    """The weights of a GGUF file or a quantized checkpoint, of which nothing is read yet. None for any other."""
    if checkpoint.gguf is not None:
        return read_tensors(checkpoint.gguf)
    if not (settings := checkpoint.quantization):
        for name, file in open_files(checkpoint).items():
            check_plain(checkpoint, name, file, "its config.json has no quantization_config")
        return None
    method = settings.get("quant_method")
    if not isinstance(method, str) or method not in _METHODS:
        raise QsampleError(
            f"{checkpoint.name} is quantized with the quant_method {method!r:.40}, and qsample reads only "
            f"{', '.join(_METHODS)} and GGUF. {_ADVICE}"
        )
    kind, make = _METHODS[method]
    try:
        scheme = make(msgspec.convert({key: x for key, x in settings.items() if x is not None}, kind))
    except ValueError as error:
        raise QsampleError(
            f"{checkpoint.name} is in a kind of {method} that qsample does not read: "
            f"{first_line(error):.200}. {_ADVICE}"
        ) from error
    return read_layers(checkpoint, scheme)
