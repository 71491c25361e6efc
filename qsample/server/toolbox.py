"""Shows every kind of tool to the model as a plain function, and turns the model's calls back."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from qsample.server import unsupported
from qsample.server.errors import ApiError
from qsample.server.tools import INPUT, CustomTool, FunctionTool, Namespace
from qsample.text.reply import Call
from qsample.text.tools import MAX_TOOLS

Declared = FunctionTool | CustomTool | Namespace
_LONGEST_STEM = 120  # leaves room for a number in a name of 128 characters


class Address(NamedTuple):
    """How the caller refers to a tool."""

    namespace: str | None
    name: str


class Entry(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: Namespace | None

    @property
    def address(self) -> Address:
        return Address(self.namespace.name if self.namespace else None, self.tool.name)


class CallersCall(NamedTuple):
    """A call in the caller's terms."""

    address: Address
    is_custom: bool
    text: str  # a function's arguments as JSON, or a custom tool's input


class Toolbox:
    def __init__(self, tools: Sequence[Declared], added: Sequence[Declared] = ()) -> None:
        """`added` are the tools that the conversation declares. Each replaces any earlier tool at its address."""
        own = list(_entries(tools))
        entries = {entry.address: entry for entry in own}
        if len(entries) < len(own):
            (repeated, _), *_ = Counter(entry.address for entry in own).most_common(1)
            raise ApiError(400, f"tools has two tools named {repeated.name!r}", "tools")
        entries |= {entry.address: entry for entry in _entries(added)}
        if len(entries) > MAX_TOOLS:
            message = f"tools may hold {MAX_TOOLS} tools, counting those in namespaces, got {len(entries)}"
            raise ApiError(400, message, "tools")
        self._names = _function_names(list(entries))
        self._entries = {self._names[address]: entry for address, entry in entries.items()}

    def functions(self) -> list[dict[str, Any]]:
        """Return the tools for `Chat.encode`. A namespace is described once, with its first function."""
        functions, described = [], set()
        for name, (tool, namespace) in self._entries.items():
            function = tool.as_function() | {"name": name}
            if namespace and namespace.description and namespace.name not in described:
                described.add(namespace.name)
                about = f"About {namespace.name} ({', '.join(self._members(namespace.name))}): {namespace.description}"
                function["description"] = f"{function['description']}\n\n{about}".lstrip()
            functions.append({"type": "function", "function": function})
        return functions

    def choice(self, choice: Any) -> Any:
        """Return `tool_choice` for `Chat.encode`, which checks whatever names no tool."""
        if not isinstance(choice, dict):
            return choice
        if choice.get("type") != "allowed_tools":
            return {"type": "function", "name": self._chosen(choice, "tool_choice")}
        allowed, where = choice, "tool_choice"
        if "allowed_tools" in choice:
            allowed, where = choice["allowed_tools"], "tool_choice.allowed_tools"
        if not isinstance(allowed, dict) or not isinstance(allowed.get("tools"), list):
            return choice
        names = []
        for index, each in enumerate(allowed["tools"]):
            is_namespace = isinstance(each, dict) and each.get("type") == "namespace"
            members = self._members(str(each.get("name"))) if is_namespace else []
            names += members or [self._chosen(each, f"{where}.tools[{index}]")]
        tools = [{"type": "function", "name": name} for name in dict.fromkeys(names)]
        return {"type": "allowed_tools", "mode": allowed.get("mode"), "tools": tools}

    def function_name(self, address: Address) -> str:
        """Return the model's name for a tool in the history, which the request need not still declare."""
        is_taken = address.namespace is not None and address.name in self._entries
        return self._names.get(address) or (_qualified(address) if is_taken else address.name)

    def for_caller(self, call: Call) -> CallersCall:
        entry = self._entries.get(call.name)
        if entry is None:
            return CallersCall(Address(None, call.name), False, call.arguments)
        is_custom = isinstance(entry.tool, CustomTool)
        return CallersCall(entry.address, is_custom, _input_in(call.arguments) if is_custom else call.arguments)

    def _members(self, namespace: str) -> list[str]:
        return [name for address, name in self._names.items() if address.namespace == namespace]

    def _chosen(self, choice: object, where: str) -> str:
        """Return the function that a choice names. It may leave out the namespace, or put it before a dot."""
        kind = str(choice.get("type", "function")) if isinstance(choice, dict) else None
        if kind in unsupported.TYPES:
            message = unsupported.TYPES[kind].refusing(f"{where}.type {kind!r}")
            raise ApiError(400, message, f"{where}.type", "unsupported_value")
        named = choice.get(kind, choice) if isinstance(choice, dict) and kind in ("function", "custom") else None
        if not isinstance(named, dict) or not isinstance(name := named.get("name"), str):
            raise ApiError(
                400, f"{where} must give the type and the name of a function or a custom tool", "tool_choice"
            )
        namespace = named.get("namespace")
        found = [each for each in self._names if each == Address(namespace, name)]
        if not found and namespace is None:
            found = [each for each in self._names if name in (each.name, f"{each.namespace}.{each.name}")]
        if len(found) != 1:
            problem = "is in several namespaces" if len(found) > 1 else "is not among the tools"
            raise ApiError(400, f"{where} names {name!r:.60}, which {problem}", "tool_choice")
        return self._names[found[0]]


def _entries(tools: Sequence[Declared]) -> Iterator[Entry]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from (Entry(member, tool) for member in tool.tools)
        else:
            yield Entry(tool, None)


def _function_names(addresses: list[Address]) -> dict[Address, str]:
    """Name each tool for the model. Small models do best with short names, so a namespace is added only at need."""
    uses = Counter(address.name for address in addresses)
    taken, names = set(uses), {}
    for address in addresses:
        name = address.name
        if address.namespace is not None and uses[name] > 1:
            stem = _qualified(address)
            numbered = (f"{stem}_{number}" for number in itertools.count(2))
            name = next(each for each in itertools.chain([stem], numbered) if each not in taken)
            taken.add(name)
        names[address] = name
    return names


def _qualified(address: Address) -> str:
    """Join a namespace and a name with no dot or dash, since some models write a call as Python does."""
    return re.sub(r"\W", "_", f"{address.namespace}_{address.name}", flags=re.ASCII)[-_LONGEST_STEM:]


def _input_in(arguments: str) -> str:
    """Return the input of a custom tool, or all that the model wrote if that has another form."""
    with suppress(ValueError, RecursionError, LookupError, TypeError):
        if isinstance(text := json.loads(arguments)[INPUT], str):
            return text.encode(errors="replace").decode()  # JSON can spell a lone surrogate
    return arguments
