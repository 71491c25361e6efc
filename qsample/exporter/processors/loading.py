"""Turn what the user names as a processor into a module of our own, or a built-in one's name."""

import os
import sys
from collections.abc import Hashable
from copy import deepcopy
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any
from unittest.mock import patch

from qsample.errors import ParameterError
from qsample.exporter.users_code import explained
from qsample.nn import LogitsProcessor
from qsample.params import BUILT_IN, PARAMETERS, unknown_name

FIELD = "processors"


def load(given: Any) -> LogitsProcessor | str:
    """`given` is a processor, its class, `FILE.py:NAME` for either, or a built-in one's name. It is left as it was."""
    if isinstance(given, str | os.PathLike):
        if (given := os.fspath(given)) in BUILT_IN:
            return given
        given = _from_file(given)
    if isinstance(given, type) and issubclass(given, LogitsProcessor):
        with explained(f"cannot make a {given.__name__} with no arguments, so name an instance of it", FIELD):
            given = given()
    if not isinstance(given, LogitsProcessor):
        raise ParameterError(f"a processor must be a qsample.nn.LogitsProcessor, got {given!r:.80}", field=FIELD)
    name = type(given).__name__
    if not hasattr(given, "_modules"):
        raise ParameterError(f"{name}.__init__ must begin with super().__init__()", field=FIELD)
    if not isinstance(given, Hashable):
        raise ParameterError(f"torch needs to hash {name}. If it is a dataclass, give it eq=False", field=FIELD)
    with explained(f"cannot copy {name}", FIELD):
        return deepcopy(given).cpu().eval().requires_grad_(False)


def _from_file(given: str) -> Any:
    file, _, name = given.rpartition(":")
    if not (file and name.isidentifier()):
        if given.endswith(".py"):
            raise ParameterError(f"name the processor in that file too, as in {given}:MyProcessor", field=FIELD)
        owner = PARAMETERS[given].processor if given in PARAMETERS else None
        unknown = (
            f"{given} is a parameter of the processor {owner}" if owner else unknown_name(given, BUILT_IN, "processor")
        )
        raise ParameterError(f"{unknown.rstrip('?')}. Give FILE.py:NAME, or one of {', '.join(BUILT_IN)}.", field=FIELD)
    path = Path(file).expanduser()
    if not path.is_file():
        raise ParameterError(f"there is no file {path} to take the processor {name} from", field=FIELD)
    loader = SourceFileLoader(f"qsample_processor_{path.stem}", str(path))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    # As a script can, it may import the files beside it.
    with explained(f"cannot run {path}", FIELD), patch.object(sys, "path", [str(path.resolve().parent), *sys.path]):
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    if not hasattr(module, name):
        found = [key for key, each in vars(module).items() if _is_a_processor(each)]
        raise ParameterError(f"{path} has no {name}. Its processors: {', '.join(found) or 'none'}.", field=FIELD)
    return getattr(module, name)


def _is_a_processor(each: object) -> bool:
    kind = each if isinstance(each, type) else type(each)
    return issubclass(kind, LogitsProcessor) and kind is not LogitsProcessor
