"""The requests of `/tokenize` and `/detokenize`, which follow vLLM's API."""

from typing import Any

from qsample.runtime.preparation import Preparation
from qsample.runtime.request import check_ids
from qsample.server.chat_request import Message, Templated
from qsample.server.errors import ApiError
from qsample.server.validation import Shape


class TokenizeRequest(Templated):
    model: str | None = None
    prompt: str | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool | None = None  # whether a raw prompt gets BOS; a chat template writes its own
    return_token_strs: bool = False

    def answer(self, preparation: Preparation) -> dict[str, Any]:
        tokenizer = preparation.needs_tokenizer()
        if (self.prompt is None) == (self.messages is None):
            raise ApiError(400, "give exactly one of prompt and messages", "prompt")
        if self.prompt is not None:
            tokenizer.check_length(len(self.prompt), "prompt")
            encode = tokenizer.encode_plain if self.add_special_tokens is False else tokenizer.encode
            ids = encode(self.prompt)
        elif self.add_special_tokens:
            raise ApiError(400, "add_special_tokens applies to a prompt only", "add_special_tokens")
        else:
            ids = self.render(preparation, [message.for_template() for message in self.messages or ()])
        names = list(map(tokenizer.name, ids)) if self.return_token_strs else None
        return {
            "count": len(ids),
            "max_model_len": preparation.manifest.max_context,
            "tokens": ids,
            "token_strs": names,
        }


class DetokenizeRequest(Shape):
    model: str | None = None
    tokens: list[int] = []  # noqa: RUF012 (pydantic copies it)

    def answer(self, preparation: Preparation) -> dict[str, Any]:
        ids = check_ids("tokens", self.tokens, preparation.manifest.vocab_size)
        return {"prompt": preparation.needs_tokenizer().decode(ids, skip_special_tokens=False)}
