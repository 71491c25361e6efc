"""Encode a conversation, with its tools, in the way that the model was taught."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from qsample.bundle import CHAT_TEMPLATE, Bundle
from qsample.bundle.folder import template_file
from qsample.bundle.reply_formats import ReasoningFormat
from qsample.errors import ParameterError, QsampleError
from qsample.text import conventions, tool_history
from qsample.text.conventions import Candidates, SystemSupport
from qsample.text.image_parts import without_images
from qsample.text.instructions import for_system_support, has_several
from qsample.text.messages import IMAGE, Message, plain_data, read_messages, text_of
from qsample.text.rendering import Renderer, Variables
from qsample.text.tokenizer import Tokenizer
from qsample.text.tool_history import GENERIC, ToolSupport
from qsample.text.tools import in_outline, read_choice, read_tools, without_strict
from qsample.text.turn import ChatPrompt, Turn


@dataclass(frozen=True)
class ChatOptions:
    """The keyword arguments of `LLM.chat` that shape the prompt."""

    tools: Any = None
    tool_choice: Any = "auto"
    parallel_tool_calls: Any = True
    chat_template_kwargs: Any = None
    continue_final_message: bool = False


class Chat:
    def __init__(self, bundle: Bundle, tokenizer: Tokenizer, formats: Candidates, template: str | None) -> None:
        """The chat template decides which of the `formats` apply. `template` replaces the bundle's."""
        self._bundle, self._tokenizer, self._formats, self._template = bundle, tokenizer, formats, template
        self._renderer = Renderer(tokenizer, bundle.manifest.generation.special_tokens, bundle.manifest.vision)

    @cached_property
    def reasoning(self) -> ReasoningFormat | None:
        has_template = self._template is not None or CHAT_TEMPLATE in self._bundle.manifest.files
        return conventions.reasoning_format(self._source if has_template else "", self._formats)

    def encode(self, messages: Any, options: ChatOptions) -> ChatPrompt:
        length = 0

        def count(text: str) -> str:
            nonlocal length
            length += len(text)
            self._tokenizer.check_length(length, "messages")
            return text

        messages, pictures = without_images(messages, self._bundle.manifest.vision)
        messages, sizes = read_messages(messages, count, bool(pictures)), [picture.size for picture in pictures]
        tools = read_tools(plain_data(options.tools or [], "tools", count))
        choice = read_choice(tools, options.tool_choice, options.parallel_tool_calls)
        variables = _variables(plain_data(options.chat_template_kwargs or {}, "chat_template_kwargs", count))
        conversation = _digests([tools, variables], messages, (picture.digest for picture in pictures))
        source, support, continues = self._source, None, bool(options.continue_final_message)
        if has_several(messages):
            messages = for_system_support(messages, self.system_support)
        if choice or tool_history.has_calls(messages):
            support = self._tool_support
            messages = tool_history.for_template(messages, support)
            if support.format.prompt and choice and not choice.is_required and tool_history.is_going_round(messages):
                choice = None
            source = source if support.format.prompt else self._tool_source
            variables["tools"] = without_strict(tools) if choice else None

        add_markup = partial(self._with_markup, support)
        variables["messages"] = messages
        try:
            text, ids = self._renderer.encode(source, variables, continues, add_markup, sizes)
        except QsampleError as error:
            if isinstance(error, ParameterError) or not choice:
                raise
            # Some templates fail on a schema, as gpt-oss's does on an enum whose default is a number.
            variables["tools"] = without_strict(list(map(in_outline, tools)))
            text, ids = self._renderer.encode(source, variables, continues, add_markup, sizes)
        if (bos := self._bundle.manifest.generation.chat_bos) is not None and ids[:1] != [bos]:
            ids = [bos, *ids]
        turn = Turn(choice, support.format if support else GENERIC, continues=continues)
        turn = turn.after(text, self.reasoning, text_of(messages[-1]) * continues)
        return ChatPrompt(ids, turn, conversation, pictures)

    def _with_markup(self, support: ToolSupport | None, variables: Variables) -> Variables:
        """Write the parts of a conversation with tools that its template would not."""
        if support is None or support.writes_calls:
            return variables
        messages, tools = variables["messages"], variables["tools"] or []
        if not tools and support.format.prompt:
            messages = messages if support.shows_calls else tool_history.as_plain_conversation(messages)
        else:
            has_own_prompt = support.format.prompt not in ("", tool_history.generic_prompt(support.format))
            messages = tool_history.written(messages, tools, support, has_own_prompt and self.system_support.first)
        return variables | {"messages": messages} | ({"tools": None} if support.format.prompt else {})

    @cached_property
    def system_support(self) -> SystemSupport:
        return conventions.system_support(partial(self._renderer.render, self._source))

    @cached_property
    def _tool_support(self) -> ToolSupport:
        render = partial(self._renderer.render, self._tool_source)
        return conventions.tool_support(render, self._tool_source, self._tokenizer.added, self._formats)

    @cached_property
    def _tool_source(self) -> str:
        name = template_file("tool_use")
        if self._template is not None or name not in self._bundle.manifest.files:
            return self._source
        return self._bundle.file(name).read_text("utf-8", "replace")

    @cached_property
    def _source(self) -> str:
        if self._template is not None:
            return self._template
        if CHAT_TEMPLATE not in self._bundle.manifest.files:
            message = (
                "this model has no chat template; give it a raw prompt, or give it a template with --chat-template"
            )
            raise QsampleError(message, field="messages")
        return self._bundle.file(CHAT_TEMPLATE).read_text("utf-8", "replace")


def _variables(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.keys() & {"messages", "tools"}:
        message = "chat_template_kwargs must map names to values, and cannot set messages or tools"
        raise ParameterError(message, field="chat_template_kwargs")
    return dict(given)


def _digests(setting: Any, messages: list[Message], of_images: Iterator[bytes]) -> list[bytes]:
    running, digests = hashlib.sha256(json.dumps(setting).encode()), []
    for message in messages:
        running.update(json.dumps(message).encode())
        if isinstance(parts := message.get("content"), list):
            running.update(b"".join(next(of_images) for part in parts if part == IMAGE))
        digests.append(running.digest())
    return digests
