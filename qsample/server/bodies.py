"""OpenAI's shapes for a response. A field that has a default is sent only if it was given.

What is made for every chunk is a TypedDict, which pydantic writes as part of a model: making models there is slower.
"""

from collections.abc import Iterable
from typing import NotRequired

from pydantic import BaseModel, TypeAdapter
from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12


class Body(BaseModel):
    def encode(self) -> bytes:
        # In ASCII, since some clients end a line at U+2028. model_dump_json would decode the bytes to a string.
        return self.__pydantic_serializer__.to_json(self, exclude_unset=True, ensure_ascii=True)

    def event(self) -> bytes:
        return b"data: %b\n\n" % self.encode()


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    refusal: None


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]  # None for the first token of an echoed prompt
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int | None  # None outside the alternatives that were asked for
    decoded_token: str


PromptLogprobs = list[dict[int, RankedLogprob] | None]  # vLLM's shape


class ToolCall(TypedDict):
    index: NotRequired[int]  # in a chunk
    id: str
    type: str
    function: dict[str, str]


class Message(TypedDict, total=False):
    role: str
    content: str | None
    reasoning: str
    reasoning_content: str  # its older name, which some clients read
    tool_calls: list[ToolCall]
    refusal: None


class Choice(TypedDict):
    index: int
    logprobs: ChatLogprobs | TextLogprobs | None
    finish_reason: str | None
    seed: NotRequired[int]  # once it has finished
    text: NotRequired[str]  # of a completion
    message: NotRequired[Message]  # of a whole chat
    delta: NotRequired[Message]  # of a chat's chunk
    prompt_logprobs: NotRequired[PromptLogprobs]  # of a completion


_CHOICE = TypeAdapter(Choice)


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class Completion(Body):
    """A whole reply, or one chunk of a stream."""

    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | None = None
    prompt_logprobs: PromptLogprobs | None = None  # of a chat

    def encode_with(self, choices: Iterable[Choice]) -> bytes:
        """Write `choices` one at a time, in place of its own, which are none.

        Pydantic holds the interpreter's lock while it writes, and a choice takes ten times the memory of its bytes.
        """
        before, key, after = self.encode().partition(b'"choices":[')
        return b"".join([before, key, b",".join(_CHOICE.dump_json(each, ensure_ascii=True) for each in choices), after])


class Model(BaseModel):
    id: str
    object: str
    created: int
    owned_by: str
    max_model_len: int  # vLLM's name for the context


class ModelList(BaseModel):
    object: str
    data: list[Model]


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(Body):
    error: Error
