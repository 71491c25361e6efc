"""The targets that a graph can be lowered for. Each has a folder here, and a row in `qsample.support`."""

import importlib
from collections.abc import Sequence

from qsample.errors import ParameterError
from qsample.exporter.targets.target import Target
from qsample.options import OPTIONS, Options
from qsample.signature import Role
from qsample.support import DTYPES, SUPPORT


def targets_of(options: Options) -> dict[str, Target]:
    """The targets that `options` asks for, each followed by any that it brings along."""
    names = [each for name in options.targets for each in (name, *_target(name).brings(options))]
    return {name: _target(name) for name in names}


def _target(name: str) -> Target:
    return importlib.import_module(f"{__name__}.{name}").TARGET


def fit_options(options: Options) -> Options:
    """Fill in the options that the targets need, and refuse any that one of them does not take."""
    for target in targets_of(options).values():
        options = target.with_defaults(options)
    for name in options.targets:
        support = SUPPORT[name]
        if options.quantize not in (None, *support.quantizations):
            advice = f"quantize to {' or '.join(support.quantizations)}"
            raise ParameterError(f"--target {name} has no kernels for {options.quantize}: {advice}", field="quantize")
        if options.opset not in support.opsets:
            raise ParameterError(f"--target {name} needs --opset {support.opsets[0]}", field="opset")
        for keyword, reason in support.lacks.items():
            if getattr(options, keyword) != OPTIONS[keyword].default:
                flag = "--" + keyword.replace("_", "-")
                raise ParameterError(f"--target {name} {reason}: leave out {flag}", field=keyword)
    return options


def check_state(options: Options, role: Role, what: str) -> None:
    """Refuse a model, described by `what`, whose kind of state one of the targets cannot keep."""
    for name in options.targets:
        if role not in SUPPORT[name].state:
            raise ParameterError(f"--target {name} cannot run {what}: use another --target", field="target")


def choose_dtype(options: Options, unsafe: Sequence[str], family: str) -> str:
    """The one type of a bundle's weights: as asked for, or else the first that every target and the family can take."""
    taken = {name: SUPPORT[name].dtypes for name in options.targets}
    safe = [dtype for dtype in DTYPES if dtype not in unsafe and all(dtype in each for each in taken.values())]
    if not safe:
        takes = "; ".join(f"{name} takes {' or '.join(dtypes)}" for name, dtypes in taken.items())
        overflows = f", and {family} overflows in {' and '.join(unsafe)}" if unsafe else ""
        raise ParameterError(f"no dtype suits this export: {takes}{overflows}. Use another --target.", field="dtype")
    if options.dtype is None:
        preferred = next((dtypes for dtypes in taken.values() if dtypes != DTYPES), DTYPES)
        return next(dtype for dtype in preferred if dtype in safe)
    advice = f"use --dtype {' or '.join(safe)}"
    if options.dtype in unsafe:
        raise ParameterError(f"{family} overflows in {options.dtype}: {advice}", field="dtype")
    for name, dtypes in taken.items():
        if options.dtype not in dtypes:
            raise ParameterError(f"--target {name} cannot compute in {options.dtype}: {advice}", field="dtype")
    return options.dtype
