"""`tools` and `tool_choice`, as OpenAI's APIs and transformers spell them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from qsample.errors import ParameterError

MAX_TOOLS = 128
NAME_PATTERN = "[A-Za-z0-9_.-]{1,128}"
_MORE_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}
_LARGEST_SIMPLE_UNION = 32
_OTHER_TYPES = ("array", "string", "number", "integer", "boolean", "null")
_CHOICES = 'tool_choice must be "none", "auto", "required", a function to call, or allowed_tools'

Schema = dict[str, Any]


class ToolChoice(NamedTuple):
    """The tools that a reply may call, and whether it must call one or may call several."""

    schemas: dict[str, Schema]  # the schema of each tool's arguments, by the tool's name
    is_required: bool
    is_parallel: bool
    strict: list[str]  # the tools whose schemas must be enforced whole, or refused


def read_tools(tools: Any) -> list[dict[str, Any]]:
    """Check tools and return them in one shape. A bare function counts as a tool."""
    if not isinstance(tools, list) or len(tools) > MAX_TOOLS:
        raise ParameterError(f"tools must be a list of at most {MAX_TOOLS} functions", field="tools")
    functions = [_function(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
    if len({function["name"] for function in functions}) < len(functions):
        raise ParameterError("tools has two functions of one name", field="tools")
    return [{"type": "function", "function": function} for function in functions]


def read_choice(tools: list[dict[str, Any]], choice: Any, is_parallel: Any) -> ToolChoice | None:
    """Check `tool_choice` against the tools, and return what may be called, or None if nothing may."""
    if not isinstance(is_parallel, bool):
        raise ParameterError("parallel_tool_calls must be true or false", field="parallel_tool_calls")
    schemas = {tool["function"]["name"]: _enforced(tool["function"]["parameters"]) for tool in tools}
    mode, names = choice or "auto", list(schemas)
    if isinstance(choice, Mapping) and choice.get("type") == "function":
        mode, names, is_parallel = "required", [_name_in(choice)], False
    elif isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools", choice)
        if not isinstance(allowed, Mapping) or not isinstance(allowed.get("tools"), list):
            raise ParameterError("tool_choice's allowed_tools must have a list of tools", field="tool_choice")
        mode, names = allowed.get("mode"), list(map(_name_in, allowed["tools"]))
    if mode not in ("none", "auto", "required"):
        raise ParameterError(f"{_CHOICES}, got {choice!r:.60}", field="tool_choice")
    for name in names:
        if not isinstance(name, str) or name not in schemas:
            raise ParameterError(f"tool_choice names {name!r:.60}, which is not among the tools", field="tool_choice")
    if mode == "required" and not names:
        raise ParameterError("tool_choice requires a call, and there are no tools", field="tool_choice")
    if mode == "none" or not names:
        return None
    strict = [tool["function"]["name"] for tool in tools if tool["function"].get("strict")]
    return ToolChoice({name: schemas[name] for name in names}, mode == "required", is_parallel, strict)


def without_strict(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the tools as the model is shown them."""
    functions = ({key: value for key, value in tool["function"].items() if key != "strict"} for tool in tools)
    return [{"type": "function", "function": function} for function in functions]


def simplified(schema: Any) -> Any:
    """Return a schema that allows all that this one does, less what can prove too complex during an output."""
    if isinstance(schema, list):
        return list(map(simplified, schema))
    if not isinstance(schema, dict):
        return schema
    inner = {key: each if key in ("const", "enum") else simplified(each) for key, each in schema.items()}
    for key in ("anyOf", "oneOf"):
        if isinstance(inner.get(key), list) and len(inner[key]) > _LARGEST_SIMPLE_UNION:
            inner[key] = [{}]
    return inner | {"pattern": ""} if isinstance(schema.get("pattern"), str) else inner


def in_outline(tool: dict[str, Any]) -> dict[str, Any]:
    return tool | {"function": tool["function"] | {"parameters": outline_of(tool["function"]["parameters"])}}


def outline_of(parameters: Schema) -> Schema:
    """Return a schema with only the arguments' names, types and descriptions, for when the whole is too complex."""
    listed = parameters.get("properties")
    if not isinstance(listed, dict):
        return {}
    types = {
        name: {
            key: each[key]
            for key in ("type", "description")
            if isinstance(each, dict) and isinstance(each.get(key), str)
        }
        for name, each in listed.items()
    }
    required = parameters.get("required")
    names = [name for name in types if isinstance(required, list) and name in required]
    return _enforced({"properties": types, "required": names})


def is_of_an_object(parameters: Any) -> bool:
    """Whether this can be the schema of a function's arguments. A type that JSON does not have is let pass."""
    return isinstance(parameters, dict) and parameters.get("type") not in _OTHER_TYPES


def _function(tool: Any, where: str) -> dict[str, Any]:
    is_function = isinstance(tool, dict) and tool.get("type", "function") == "function"
    function = tool.get("function", tool) if is_function else None
    if not isinstance(function, dict):
        raise ParameterError(f'{where} must be {{"type": "function", "function": {{"name": ...}}}}', field="tools")
    name, description, parameters = (function.get(key) for key in ("name", "description", "parameters"))
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name):
        message = f"{where} needs a name of 1 to 128 letters, digits, dots, dashes and underscores, got {name!r:.60}"
        raise ParameterError(message, field="tools")
    if not isinstance(description, str | None):
        raise ParameterError(f"the description of {where} must be a string", field="tools")
    if not (parameters is None or is_of_an_object(parameters)):
        raise ParameterError(f"the parameters of {where} must be the JSON schema of an object", field="tools")
    shown = {key: value for key, value in function.items() if key != "type" and value is not None}
    return shown | {"description": description or "", "parameters": parameters or {"type": "object", "properties": {}}}


def _name_in(choice: Any) -> Any:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    return function.get("name") if isinstance(function, Mapping) else None


def _enforced(parameters: Schema) -> Schema:
    """Return the schema to enforce, which forbids unlisted arguments unless the tool's own schema allows them."""
    listed, required = parameters.get("properties"), parameters.get("required", [])
    is_whole = isinstance(listed, dict) and isinstance(required, list) and all(name in [*listed] for name in required)
    closed = {"additionalProperties": False} if is_whole and not _MORE_PROPERTIES & parameters.keys() else {}
    return parameters | {"type": "object"} | closed
