"""The comparison that ends every export: each graph, on ONNX Runtime, against the source model run eagerly."""

import math
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch

from qsample.bundle import Manifest
from qsample.errors import QsampleError, first_line
from qsample.exporter.graphs import TUNED
from qsample.exporter.passes.linears import lower_linears, mark_linears
from qsample.exporter.passes.widen import widen
from qsample.signature import BATCH, Port

TOKENS, DECODED = 20, 2
# Root-mean-square error of the top log-probabilities, over the spread of the logits. A wrong graph scores 1 or more.
EXACT, ROUNDED = 2e-4, 0.1


class Expected(NamedTuple):
    ids: np.ndarray  # [2, length]
    logprobs: np.ndarray  # [2, DECODED + 1, V], at the last positions


@torch.no_grad()
def expectation(model: Any, num_valid: int, context: int, past_window: bool) -> Expected:
    """`past_window` is for an architecture that is not known to tell the attention function about its window."""
    window = getattr(model.config.get_text_config(), "sliding_window", None) or 0
    length = min(context, TOKENS + (window if past_window and window < context else 0))
    ids = torch.randint(num_valid // 2, (2, length), generator=torch.Generator().manual_seed(0))
    if isinstance(bos := getattr(model.config.get_text_config(), "bos_token_id", None), int) and 0 <= bos < num_valid:
        ids[:, 0] = bos
    model.set_experts_implementation("eager")
    last = min(DECODED + 1, length)
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, -last:]):
        logits = model(input_ids=ids, use_cache=False).logits.float()
    if not logits.isfinite().all():
        overflow = "it overflows in float16: use --dtype bfloat16 or float32"
        cause = overflow if model.dtype == torch.float16 else "its weights may be damaged"
        raise QsampleError(f"the model's logits are not finite; {cause}")
    return Expected(ids.numpy(), logits.log_softmax(-1).numpy())


def check(folder: Path, manifest: Manifest, expected: Expected) -> None:
    options = manifest.options
    for variant, (name, *_) in manifest.graphs.items():
        try:
            session = _session(folder / name, options.dtype != "float32", variant == TUNED)
            errors = _errors(session, manifest, expected)
            del session
        except Exception as failure:
            raise QsampleError(f"the exported {name} does not run on ONNX Runtime: {first_line(failure)}") from failure
        # Integer products have weights rounded apart from the source's, enough to send a token to another expert.
        typical = np.median if variant == TUNED and options.tune == "throughput" else np.mean
        error = float(np.sqrt(typical(errors)))
        limit = EXACT if options.dtype == "float32" and options.quantize is None else ROUNDED
        if not error <= limit:
            raise QsampleError(
                f"the exported {name} disagrees with the source model (relative logit error {error:.2g}, "
                f"limit {limit:g}), so no bundle was written. The model does something that the graph does not carry."
            )


def _session(path: Path, is_half: bool, is_tuned: bool) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    # Weights are then read from the mapped file as they are needed, and never copied all at once.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # the file's order
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_cpu_mem_arena = options.enable_mem_pattern = options.enable_mem_reuse = False
    source: Path | bytes = path
    if is_half:  # a fused node runs last, so every weight would be widened before the first was freed
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if is_half and not is_tuned:  # the CPU has no bfloat16 kernels
        model = ir.load(path)
        mark_linears(model)
        widen(model)
        lower_linears(model, for_onnxruntime=True)
        source = ir.to_proto(model).SerializeToString()
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"], disabled_optimizers=["ConstantFolding"])


def _errors(session: Any, manifest: Manifest, expected: Expected) -> np.ndarray:
    """Prefill in chunks, then decode. The mean squared relative error at each position that is compared."""
    signature, length = manifest.signature, expected.ids.shape[1]
    rows = manifest.options.batch_size or len(expected.ids)
    expected = Expected(*(np.resize(array, (rows, *array.shape[1:])) for array in expected))
    width = session.get_inputs()[0].shape[1]  # a number if it is static
    chunk = width if isinstance(width, int) else manifest.max_chunk

    def neutral(port: Port) -> np.ndarray:
        shape = [axis if isinstance(axis, int) else rows if axis == BATCH else 1 for axis in port.shape]
        dtype = np.dtype("float32" if "float" in port.dtype else port.dtype)
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)  # zeros that cost nothing
        array = np.frombuffer(memory, dtype).reshape(shape)
        if port.neutral:
            array.fill(port.neutral)
        return array

    feeds = {port.name: neutral(port) for port in signature.graph_inputs}
    feeds["logprobs"][:] = True
    compared = list(range(length - expected.logprobs.shape[1] + 1, length + 1))
    errors, start = [], 0
    for end in [*range(chunk, compared[0], chunk), *compared]:
        padding = width - (end - start) if isinstance(width, int) else 0
        feeds["input_ids"] = np.pad(expected.ids[:, start:end].astype(np.int32), [(0, 0), (0, padding)])
        feeds["start_position"][:], feeds["num_tokens"][:], start = start, end - start, end
        if "previous_hidden" in feeds:
            feeds["previous_hidden"] = np.zeros(
                (*feeds["input_ids"].shape, feeds["previous_hidden"].shape[2]), "float32"
            )
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for name in ("top_ids", "top_logprobs"):
            binding.bind_output(name)
        for port in signature.state:
            binding.bind_ortvalue_output(port.output, ort.OrtValue.ortvalue_from_numpy(feeds[port.name]))
        session.run_with_iobinding(binding)
        if end in compared:
            wanted = expected.logprobs[:, compared.index(end)]
            ids, found = (output.numpy()[:, 0, : manifest.num_valid].copy() for output in binding.get_outputs()[:2])
            best = -np.sort(-wanted[:, : manifest.num_valid])[:, : found.shape[1]]
            errors.append(np.hstack([found - np.take_along_axis(wanted, ids, 1), found - best]))
    return np.square(np.divide(errors, expected.logprobs.std(-1).mean() + 1e-6)).mean(-1)
