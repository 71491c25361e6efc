"""A choice's log-probabilities, in the shapes that the chat and completions endpoints send."""

import codecs
from collections.abc import Iterator
from typing import Any

from qsample.runtime.request import Request
from qsample.text.spelling import Spelling

Json = dict[str, Any]
UNLIKELY = -9999.0  # OpenAI's lowest log-probability, since JSON has no infinity


def _as_bytes(data: bytes) -> str:
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)  # as OpenAI writes it


class Logprobs:
    """Reports one choice's log-probabilities. Each call covers the tokens from the last call's `end` to its own."""

    def __init__(self, request: Request, spelling: Spelling, text_offset: int = 0, echoes: bool = False) -> None:
        """With `echoes`, the first call of `for_text` reports the prompt's tokens too."""
        self._request, self._spelling = request, spelling
        self._text_offset, self._echoes = text_offset, echoes
        self._reported = 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def for_chat(self, end: int) -> Json:
        content = []
        for token, logprob, top in self._unreported(end):
            alternatives = [self._entry(*pair) for pair in top.items()]
            content.append({**self._entry(token, logprob), "top_logprobs": alternatives})
        return {"content": content, "refusal": None}

    def for_text(self, end: int) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        echoed, self._echoes = list(self._of_prompt()) if self._echoes else [], False
        for token, logprob, top in [*echoed, *self._unreported(end)]:
            is_whole = len(columns["tokens"]) < len(echoed) or not self._request.params.skip_special_tokens
            columns["tokens"].append(self._string(token))
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(None if logprob is None else self._by_string(top | {token: logprob}))
            columns["text_offset"].append(self._text_offset)
            data = self._spelling.data(token) if is_whole else self._spelling.shown[token]
            self._text_offset += len(self._characters.decode(data))
        return columns

    def for_prompt(self) -> list[dict[int, Json] | None]:
        """Report the prompt's log-probabilities in vLLM's shape. Only the likeliest tokens have a rank."""
        report = []
        for token, logprob, top in self._of_prompt():
            ranks = {each: rank for rank, each in enumerate(top, 1)}
            values = {} if logprob is None else {token: logprob} | top
            entry = {
                each: {"logprob": value, "rank": ranks.get(each), "decoded_token": self._string(each)}
                for each, value in values.items()
            }
            report.append(entry or None)
        return report

    def _of_prompt(self) -> Iterator[tuple[int, float | None, dict[int, float]]]:
        first, *rest = self._request.tokens[: self._request.prompt_length]
        yield first, None, {}
        for token, (logprob, top) in zip(rest, self._request.scores, strict=True):
            yield token, max(logprob, UNLIKELY), top

    def _by_string(self, logprobs: dict[int, float]) -> dict[str, float]:
        """Key tokens by their text. Where two read alike, the byte token or the less likely one is keyed by bytes."""
        is_byte, found = self._spelling.tokenizer.is_byte, {}
        for token in sorted(logprobs, key=lambda token: (is_byte(token), -logprobs[token])):
            string = self._string(token)
            found[_as_bytes(self._spelling.data(token)) if string in found else string] = logprobs[token]
        return dict(sorted(found.items(), key=lambda pair: -pair[1]))

    def _string(self, token: int) -> str:
        data = self._spelling.data(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return _as_bytes(data)

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._string(token), "logprob": logprob, "bytes": list(self._spelling.data(token))}

    def _unreported(self, end: int) -> Iterator[tuple[int, float, dict[int, float]]]:
        """Yield each new token, its log-probability, and those of the likeliest tokens at its position."""
        request = self._request
        start, self._reported = self._reported, end
        for position in range(start, end):
            token = request.tokens[request.prompt_length + position]
            top = request.top_logprobs[position] if request.params.logprobs else {}
            yield token, max(request.logprobs[position], UNLIKELY), top
