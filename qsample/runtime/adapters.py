"""Fit LoRA adapters to a bundle's program, and refuse those that are for another model."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from qsample.backends import MERGE_INSTEAD, WITH_PROGRAMS, programs, without_adapters
from qsample.backends.adapters import Adapter, Factors, joined
from qsample.bundle import CHAT_TEMPLATE, Bundle
from qsample.bundle.matrices import Matrix
from qsample.bundle.program import Module, read_program
from qsample.errors import ParameterError, QsampleError, at
from qsample.limits import MAX_ADAPTERS
from qsample.params import PARAMETERS
from qsample.store.base_names import Likeness, likeness
from qsample.store.checkpoint import ADAPTER_CONFIG
from qsample.store.lora import Saved, find_lora, read_tensors

# What transformers puts before a text model's modules. It differs between its releases, and when there is a tower.
_WRAPPERS = re.compile(r"^((model|language_model|text_model|transformer)\.)*")
_OF_A_TOWER = re.compile(r"vis(ion|ual)|audio|projector|connector")
# How far a row that PEFT saved of the base may be from the bundle's, as a share of its length: floats, and integers.
_ROUNDING, _QUANTIZING = 0.01, 0.25
_ROWS_AT_ONCE = 1024


def find_adapters(given: Any, backend: str) -> dict[str, Saved]:
    """Find the adapters that a model is opened with, and refuse what can be refused before the model is found."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(each, str | os.PathLike) for each in given.values()):
        message = f"adapters must map names to folders or hub ids, got {given!r:.60}"
        raise ParameterError(message, field="adapters")
    if len(given) > MAX_ADAPTERS:
        raise ParameterError(f"adapters may hold at most {MAX_ADAPTERS} entries, got {len(given)}", field="adapters")
    if given and backend not in ("auto", *WITH_PROGRAMS):
        raise without_adapters(f"this is {backend}")
    found = {}
    for name, source in given.items():
        PARAMETERS["adapter"].kind.check("adapters", name)
        with at(f"the adapter {name}"):
            found[name] = find_lora(os.fspath(source))
    return found


def check_adapter(name: Any, loaded: Collection[str]) -> None:
    """Refuse a request for an adapter that the model was not opened with."""
    if isinstance(name, str) and name not in loaded:
        others = f"It has {', '.join(loaded):.400}" if loaded else "It was opened with none"
        message = f"the model has no adapter {name!r:.200}. {others}."
        raise ParameterError(message, field="adapter", code="unknown_adapter")


def fit_adapters(found: Mapping[str, Saved], bundle: Bundle) -> dict[str, Adapter]:
    if not found:
        return {}
    fitted = {}
    with programs.fitting(bundle):
        base = _Base(bundle)
    for name, saved in found.items():
        with at(f"the adapter {name}"):
            doubts = [_check_base(saved, bundle), _check_template(saved, bundle)]
            fitted[name] = base.fit(saved)
        for doubt in filter(None, doubts):
            warnings.warn(f"the adapter {name}: {doubt}", stacklevel=4)
    return fitted


def _check_base(saved: Saved, bundle: Bundle) -> str | None:
    """Returns what could not be checked."""
    named, own = saved.config.base_model_name_or_path, bundle.manifest.source and bundle.manifest.source.model
    if (found := likeness(named, own or None)) is Likeness.SAME:
        return None
    if likeness(saved.source, own or None) is Likeness.SAME:
        raise QsampleError(f"this bundle was exported from {own}, so it has that adapter merged already")
    if found is Likeness.OTHER:
        raise QsampleError(
            f"it was trained on {named:.200}, and this bundle is of {own}. If those are the same weights, set "
            f"base_model_name_or_path in a copy of its {ADAPTER_CONFIG} to the second."
        )
    says = f"names {named:.200} as its base" if named else "names no base"
    return f"it {says}, so only its shapes show that it is for {own}"


def _check_template(saved: Saved, bundle: Bundle) -> str | None:
    if not (theirs := saved.folder / CHAT_TEMPLATE).is_file():
        return None
    ours = bundle.file(CHAT_TEMPLATE).read_bytes() if CHAT_TEMPLATE in bundle.manifest.files else b""
    if theirs.read_bytes().strip() == ours.strip():
        return None
    return (
        f"it has a chat template of its own, and all slots use the model's. To use it, give {theirs} as chat_template"
    )


class _Base:
    """The matrices of a bundle's program, and the modules that they came from."""

    def __init__(self, bundle: Bundle) -> None:
        program, constants = read_program(bundle)
        if not program.modules:
            raise QsampleError(f"{bundle.path} does not say which modules its weights came from. Export it again.")
        self._has_coarse_head = bundle.manifest.options.coarse_head
        self._modules: dict[str, list[Module]] = defaultdict(list)
        self._matrices: dict[int, Matrix] = {}
        for module in program.modules:
            operation = program.operations[module.operation]
            matrix = self._matrices[module.operation] = Matrix.of(operation, program, constants)
            if module.operation < 0 or not 0 <= module.first_row < module.first_row + module.rows <= matrix.rows:
                raise ValueError(f"{module.name} is outside its matrix")
            self._modules[_WRAPPERS.sub("", module.name)].append(module)

    def fit(self, saved: Saved) -> Adapter:
        factors, tables = read_tensors(saved)
        # A text model's training leaves the factors of a tower as they began, with a product of zero.
        factors = {
            path: own for path, own in factors.items() if (own.a.any() and own.b.any()) or not _OF_A_TOWER.search(path)
        }
        if not factors:
            raise QsampleError("it changes only a tower, and none of the text model's layers")
        changed: dict[int, dict[int, Factors]] = defaultdict(dict)
        for path, own in factors.items():
            for module in self._find(path):
                matrix = self._matrices[module.operation]
                if matrix.is_table and saved.config.ensure_weight_tying:
                    raise QsampleError(
                        f"it has ensure_weight_tying, which a slot's adapter cannot have. {MERGE_INSTEAD}"
                    )
                shape = (module.rows, matrix.columns)
                _check_shape(path, (len(own.b), own.a.shape[1]), shape[::-1] if matrix.is_table else shape)
                if changed[module.operation].setdefault(module.first_row, own) is not own:
                    raise QsampleError(f"it has factors for {module.name} twice")
        for path, table in tables.items():
            self._check_is_the_bases(path, table)
        return {at: joined(own, self._matrices[at].outputs, self._matrices[at].is_gated) for at, own in changed.items()}

    def _find(self, path: str) -> list[Module]:
        modules = self._modules.get(_WRAPPERS.sub("", path))
        if modules and all(self._matrices[module.operation].parts == 1 for module in modules):
            return modules
        if modules:
            reason = "is applied several times to each token, which a slot's adapter cannot follow"
        elif _OF_A_TOWER.search(path):
            reason = "is in a tower, and a slot's adapter changes only the text model"
        elif ".experts" in path:
            reason = "is of a mixture's experts, which a slot's adapter cannot change"
        elif self._has_coarse_head and "." not in _WRAPPERS.sub("", path):
            reason = "cannot be changed in a bundle with --coarse-head"
        else:
            raise QsampleError(f"{path:.200} is not among this model's matrices. Is it for another base?")
        raise QsampleError(f"{path:.200} {reason}. {MERGE_INSTEAD}")

    def _check_is_the_bases(self, path: str, saved: np.ndarray) -> None:
        module = self._find(path)[0]
        matrix = self._matrices[module.operation]
        _check_shape(path, saved.shape, (module.rows, matrix.columns))
        for start in range(0, module.rows, _ROWS_AT_ONCE):
            theirs = saved[start : start + _ROWS_AT_ONCE].astype(np.float32)
            ours = matrix.read(module.first_row + start, len(theirs))
            allowed = (_QUANTIZING if matrix.bits else _ROUNDING) * np.linalg.norm(ours, axis=1) + 1e-6
            if not (np.linalg.norm(theirs - ours, axis=1) <= allowed).all():
                raise QsampleError(f"it has a whole {path} that is not this model's. {MERGE_INSTEAD}")


def _check_shape(path: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        sizes = [" by ".join(map(str, shape)) for shape in (found, wanted)]
        raise QsampleError(f"its {path} is {sizes[0]}, and this model's is {sizes[1]}: it is for another base")
