"""What a graph is lowered for. Each of `options.TARGETS` is a module here, whose `TARGET` says all that is its own."""

import importlib
from collections.abc import Sequence

from qsample.errors import ParameterError
from qsample.exporter.targets.target import Target
from qsample.nn.split import StepSampler
from qsample.options import DTYPES, Options
from qsample.signature import Role


def targets_of(options: Options) -> dict[str, Target]:
    """Those of `options`, each followed by any that it brings along."""
    names = [each for name in options.targets for each in (name, *_target(name).brings(options))]
    return {name: _target(name) for name in names}


def _target(name: str) -> Target:
    return importlib.import_module(f"{__name__}.{name}").TARGET


def fit_options(options: Options) -> Options:
    """Fill in what the targets need, and refuse what one of them cannot do."""
    for target in targets_of(options).values():
        options = target.with_defaults(options)
    for name, target in targets_of(options).items():
        if options.return_probs and issubclass(target.sampler, StepSampler):
            message = f"--target {name} has no Loop, which return_probs needs: use --target portable"
            raise ParameterError(message, field="return_probs")
        if options.quantize not in (None, *target.quantizations):
            advice = " or ".join(target.quantizations) or "nothing"
            message = f"--target {name} has no kernels for {options.quantize}: quantize to {advice}"
            raise ParameterError(message, field="quantize")
        if options.opset not in target.opsets:
            raise ParameterError(f"--target {name} needs --opset {target.opsets[0]}", field="opset")
        if options.tensor_parallel > 1 and not target.has_collectives:
            message = f"--target {name} has no collectives, which tensor_parallel needs: use --pipeline-parallel"
            raise ParameterError(message, field="tensor_parallel")
        target.check_options(options)
    return options


def check_state(options: Options, role: Role, what: str) -> None:
    for name, target in targets_of(options).items():
        if role not in target.keeps:
            raise ParameterError(f"--target {name} cannot run {what}: use another --target", field="target")


def choose_dtype(options: Options, unsafe: Sequence[str], family: str) -> str:
    """The one type of a bundle's weights: as asked for, or else the first that every target and the family can take."""
    targets = targets_of(options)
    shared = [dtype for dtype in DTYPES if all(dtype in target.dtypes for target in targets.values())]
    safe = [dtype for dtype in shared if dtype not in unsafe]
    if not safe:
        takes = "; ".join(f"{name} takes {' or '.join(target.dtypes)}" for name, target in targets.items())
        overflows = f", and {family} overflows in {' and '.join(unsafe)}" if unsafe else ""
        raise ParameterError(f"no dtype suits this export: {takes}{overflows}. Use another --target.", field="dtype")
    if options.dtype is None:
        fussiest_first = sorted(targets.values(), key=lambda target: target.dtypes == DTYPES)
        return next(dtype for dtype in fussiest_first[0].dtypes if dtype in safe)
    advice = f"use --dtype {' or '.join(safe)}"
    if options.dtype in unsafe:
        raise ParameterError(f"{family} overflows in {options.dtype}: {advice}", field="dtype")
    for name, target in targets.items():
        if options.dtype not in target.dtypes:
            raise ParameterError(f"--target {name} cannot compute in {options.dtype}: {advice}", field="dtype")
    return options.dtype
