"""The tools that a request declares: functions, custom tools and namespaces of both."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field

from qsample.server import unsupported
from qsample.server.validation import Shape, by_type, expecting
from qsample.text.tools import NAME_PATTERN, is_of_an_object

INPUT = "input"  # the one argument of the function that stands for a custom tool

Name = Annotated[
    str, Field(pattern=f"^{NAME_PATTERN}$"), expecting("1 to 128 letters, digits, dots, dashes and underscores")
]


def _of_an_object(schema: dict[str, Any]) -> dict[str, Any]:
    if not is_of_an_object(schema):
        raise ValueError("must be the JSON schema of an object")
    return schema


class NamedTool(Shape):
    """A tool that the model can call."""

    # A deferred tool is shown at once. `async_` is how the `openai` package dumps `async`.
    ignored = frozenset({"async", "async_", "defer_loading", "output_schema", "cache_control"})
    refused = unsupported.TOOL_FIELDS

    name: Name
    description: str = ""


class FunctionTool(NamedTool):
    model_config = ConfigDict(extra="allow")  # some templates show more, such as transformers' `return`

    type: Literal["function"] = "function"
    parameters: Annotated[dict[str, Any], AfterValidator(_of_an_object)] = Field({"type": "object", "properties": {}})
    strict: bool | None = None

    def as_function(self) -> dict[str, Any]:
        return self.model_dump(exclude={"type"}, exclude_none=True)


class FreeText(Shape):
    type: Literal["text"] = "text"


class Grammar(Shape):
    type: Literal["grammar"] = "grammar"
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(NamedTool):
    """A tool whose input is one string, and not JSON."""

    type: Literal["custom"] = "custom"
    format: Annotated[FreeText | Grammar, by_type({"text": FreeText, "grammar": Grammar}, may_nest=True)] = FreeText()

    def as_function(self) -> dict[str, Any]:
        description, text = self.description, {"type": "string"}
        if isinstance(self.format, Grammar) and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"  # a schema's pattern may match anywhere
        elif isinstance(self.format, Grammar):
            description = f"{description}\n\nThe {INPUT} follows this Lark grammar:\n{self.format.definition}".strip()
        parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        return {"name": self.name, "description": description, "parameters": parameters}


_CALLABLE: dict[str, type[Shape]] = {"function": FunctionTool, "custom": CustomTool}
Tool = Annotated[FunctionTool | CustomTool, by_type(_CALLABLE, default="function", may_nest=True)]


class Namespace(Shape):
    type: Literal["namespace"] = "namespace"
    name: str
    description: str = ""
    tools: list[Tool] = Field([])


ToolOrNamespace = Annotated[
    FunctionTool | CustomTool | Namespace,
    by_type(_CALLABLE | {"namespace": Namespace}, default="function", may_nest=True),
]
