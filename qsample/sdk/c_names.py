"""The C library's global names: those that it exports, and those that an app must not see."""

import re
from collections.abc import Iterable

PRIVATE_PREFIX = "qsample_private_"
# At the start of a line, a type and then a name: of a function, or of a variable with its size or its value.
_GLOBAL = re.compile(r"^(?!static|typedef|extern|INLINE|struct \w+;)\w[\w *]*[ *](\w+)(?:\(|\[|;| =)", re.MULTILINE)
_PUBLIC = re.compile(r"^QSAMPLE_API [\w *]*[ *](\w+)\(", re.MULTILINE)


def private_names(sources: Iterable[bytes]) -> bytes:
    """A header that prefixes what the library's .c files define, since a static library cannot hide it."""
    names = {name for source in sources for name in _GLOBAL.findall(source.decode())}
    lines = [f"#define {name} {PRIVATE_PREFIX}{name}\n" for name in sorted(names) if not name.startswith("qsample_")]
    comment = "/* Every file of the library begins with this one, so that none of its names collides with an app's. */"
    return f"{comment}\n{''.join(lines)}".encode()


def module_definition(header: bytes) -> bytes:
    """The file that tells Windows' linker what the DLL exports."""
    return "".join(["EXPORTS\n", *(f"    {name}\n" for name in _PUBLIC.findall(header.decode()))]).encode()
