"""Whether a bundle's plan can fit a GPU, and if not, how to split the model so that it does."""

import math

from qsample.backends.cuda.driver import Driver
from qsample.backends.tensorrt.plan import has_gpu, import_tensorrt, source_graphs
from qsample.bundle import Bundle
from qsample.bundle.layout import Layout
from qsample.bundle.manifest import STEP
from qsample.signature import Role

USABLE = 0.9  # the share of a GPU's memory for weights and slots; the driver and the workspace take the rest
GIB = 2**30


def suggest_split(bundle: Bundle, slots: int, gibibytes: float | None) -> str | None:
    """Advice for a model that does not fit a GPU of this size, or else this machine's GPU. Otherwise None."""
    memory = gibibytes * GIB if gibibytes else Driver().gpu().memory if has_gpu() else None
    if memory is None or bundle.manifest.kind != "model":
        return None
    options = bundle.manifest.options
    needs = [_bytes(rank, options.batch_size or slots) for rank in bundle.ranks]
    if max(needs) <= USABLE * memory:
        return None
    ranks = max(math.ceil(sum(needs) / (USABLE * memory)), options.ranks + 1)
    caches = [port for port in bundle.manifest.signature.state if port.role == Role.CACHE]
    heads, layers = math.gcd(*(int(port.shape[1]) for port in caches)), len(caches) // 2
    splits = [f"--pipeline-parallel {ranks}"] if ranks <= layers else []
    splits += [f"--tensor-parallel {count}" for count in range(ranks, heads + 1) if heads % count == 0][:1]
    remedies = [*splits, *["--quantize int4"] * (options.quantize != "int4"), "a smaller --max-context"]
    return (
        f"the weights and {slots} slots need {max(needs) / GIB:.3g} GiB of a GPU that has {memory / GIB:.3g}. "
        f"Export with {' or '.join(remedies)}."
    )


def _bytes(bundle: Bundle, slots: int) -> int:
    """The bytes of a rank's weights and slots. It is an upper bound, since targets may share a file of weights."""
    step, manifest = source_graphs(import_tensorrt(), bundle)[STEP], bundle.manifest
    weights = sum(manifest.files[name].size for name in manifest.graphs[step.name])
    return weights + slots * Layout(step.signature.state).slot_bytes
