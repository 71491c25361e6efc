"""All that exists only so that bundles of formats 1 and 2 still open and give their tokens.

- qsample 0.2 recorded neither `graph_details` nor the roles of the state.
- Both formats record the option `tune`, which changed a quantized bundle's tokens.
- Both list their family's built-in tool and reasoning formats as if they were the user's own.
- In both, a bundle without control flow samples from its top `max_top_k` alone, and reports `Status.TRUNCATED`.

dataset/earlier_formats.py does the same for the folders of datasets.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from qsample.bundle.manifest import STEP, Generation, Graph, Manifest
from qsample.bundle.reply_formats import ReasoningFormat, ToolFormat
from qsample.options import ONNXRUNTIME, PORTABLE
from qsample.signature import Port, Role

RETIRED_DEFAULTS = {"tune": "latency"}  # the value of each retired option that today's exports match


def completed(manifest: Manifest, stored_options: Mapping[str, Any]) -> Manifest:
    """The manifest with its retired options, and with whatever its release did not yet record."""
    retired = {name: str(stored_options[name]) for name in RETIRED_DEFAULTS if name in stored_options}
    manifest = replace(manifest, retired_options=retired)
    return _with_details(manifest) if PORTABLE in manifest.graphs and not manifest.graph_details else manifest


def truncates(manifest: Manifest) -> bool:
    """Whether the bundle's sampler leaves out the tokens beyond its top `max_top_k`."""
    return manifest.format_version <= 2 and not manifest.options.control_flow


def own_formats(
    generation: Generation, tools: Sequence[ToolFormat], reasoning: Sequence[ReasoningFormat]
) -> tuple[Sequence[ToolFormat], Sequence[ReasoningFormat]]:
    """The formats that came from the user's recipe, given those that are built in."""
    if generation.has_only_own_formats:
        return generation.tool_formats, generation.reasoning_formats

    def text(form: ToolFormat) -> str:
        return "".join(f"{form.before}{form.call}{form.between}{form.after}".split())

    own = [form for form in generation.tool_formats if text(form) not in map(text, tools)]
    return own, [form for form in generation.reasoning_formats if form not in reasoning]


def with_retired_options(options: Mapping[str, Any], manifest: Manifest) -> dict[str, Any]:
    """`options` and the bundle's retired ones, in their old order, so that its model card is still recognised."""
    items, place = list(options.items()), list(options).index("coarse_head") + 1
    return dict([*items[:place], *manifest.retired_options.items(), *items[place:]])


def _with_details(manifest: Manifest) -> Manifest:
    signature = replace(manifest.signature, state=tuple(map(_with_role, manifest.signature.state)))
    runtimes = ["onnxruntime-cuda", "onnxruntime-tensorrt", "openvino", "tensorrt", "tensorrt-rtx"]
    if manifest.options.dtype != "bfloat16":
        runtimes.append("onnxruntime")
    details = {PORTABLE: Graph(PORTABLE, STEP, dict.fromkeys(runtimes, "0"), signature)}
    if ONNXRUNTIME in manifest.graphs:
        details[ONNXRUNTIME] = Graph(ONNXRUNTIME, STEP, {"onnxruntime": "0"}, signature.in_float32())
    options = replace(manifest.options, max_context=manifest.max_context)
    return replace(manifest, options=options, signature=signature, graph_details=details)


def _with_role(port: Port) -> Port:
    is_cache = port.name.startswith(("key_cache_", "value_cache_"))
    return replace(port, role=Role.CACHE, time_axis=2) if is_cache else replace(port, role=Role.HISTORY)
