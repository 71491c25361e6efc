"""Whisper's rules for decoding, between the model and the sampler. They forbid tokens, and change no other logit."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qsample.bundle.speech import Speech
from qsample.nn.filters import INF
from qsample.signature import NO_SPEECH

STATE = "timestamp_state_0"  # whether the row's last token was a timestamp, and the latest one that it has had


class Bans(NamedTuple):
    always: Sequence[int]
    at_first: Sequence[int]
    latest_start: int  # the latest that the first timestamp may be, counted in timestamps


def _unless(is_forbidden: Tensor) -> Tensor:
    return torch.where(is_forbidden, -INF, 0.0)


class SpeechRules(nn.Module):
    """Applies Whisper's rules to a row's output: a forced header and then the text, fed back one token a step."""

    bans: Tensor
    of_languages: Tensor

    def __init__(self, speech: Speech, bans: Bans, vocab_size: int) -> None:
        super().__init__()
        self.speech, self.vocab_size = speech, vocab_size
        self.latest_start = speech.first_timestamp + bans.latest_start
        table = torch.zeros(3, vocab_size)  # with no rules; with them; at the text's first token
        table[1:, list(bans.always)] = table[2, list(bans.at_first)] = -INF
        self.register_buffer("bans", table, persistent=False)
        special = torch.arange(speech.end, speech.first_timestamp)
        is_language = torch.isin(special, torch.tensor(list(speech.languages.values()), dtype=torch.long))
        self.register_buffer("of_languages", _unless(~is_language), persistent=False)

    def forward(self, raw: Tensor, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Forbid the tokens of `raw` [B, V] that the rules exclude, and update the timestamp state."""
        end, first = self.speech.end, self.speech.first_timestamp
        special_ids, stamp_ids = (
            torch.arange(*span, dtype=torch.int32) for span in ((end, first), (first, self.vocab_size))
        )
        made = inputs["start_position"] + inputs["num_tokens"] - inputs["prompt_length"]
        is_on = inputs["task"] >= 0
        index = made - self.speech.header_length(timestamps=False) + inputs["timestamps"].int()  # within the text
        in_header, in_text = is_on & (index < 0), is_on & (index >= 0)
        is_timed = in_text & inputs["timestamps"]

        last = inputs["input_ids"].gather(1, (inputs["num_tokens"] - 1).clamp(min=0).long())
        is_stamp = (last >= first) & (index > 0)
        follows_stamp = (index < 2) | (inputs[STATE][:, :1] > 0)
        latest = torch.where(is_stamp, last, torch.where(index > 0, inputs[STATE][:, 1:].int(), 0))
        state = torch.where(inputs["num_tokens"] > 0, torch.cat([is_stamp.float(), latest.float()], 1), inputs[STATE])

        # A segment is text between two timestamps, and times never go back.
        has_opened, has_closed, is_first = is_stamp & follows_stamp, is_stamp & ~follows_stamp, index == 0
        untimely = (
            has_opened | (stamp_ids < latest + (~has_closed).int()) | (is_first & (stamp_ids > self.latest_start))
        )
        logits = raw + nn.functional.embedding((in_text.long() + (in_text & is_first).long())[:, 0], self.bans)
        text, special, stamps = logits.split([end, first - end, self.vocab_size - first], 1)
        stamps = stamps + _unless(in_header | (is_timed & untimely))
        is_unforced = special_ids != self._forced(special, inputs, made)
        special = special + _unless((in_header & is_unforced) | (is_timed & (special_ids == first - 1)))

        # Where the timestamps together are likelier than any other token, one of them must follow.
        no_text = in_header | (is_timed & has_closed)
        rival = torch.maximum(text.amax(1, True) + _unless(no_text), special.amax(1, True))
        peak = stamps.amax(1, True).clamp(min=-1e30)
        needs_stamp = is_timed & (is_first | ((stamps - peak).exp().sum(1, True).log() + peak > rival))
        ruled = torch.cat([text + _unless(no_text | needs_stamp), special + _unless(needs_stamp), stamps], 1)
        return {"logits": ruled[:, None], f"{STATE}_out": state, NO_SPEECH: raw.softmax(1)[:, first - 2 : first - 1]}

    def _forced(self, special: Tensor, inputs: Mapping[str, Tensor], made: Tensor) -> Tensor:
        """The header's next token, as [B, 1]."""
        untimed = torch.full_like(made, self.speech.first_timestamp - 1)
        if not self.speech.languages:
            return untimed
        detected = (special + self.of_languages).argmax(1, True).int() + self.speech.end
        language = torch.where(inputs["language"] < 0, detected, inputs["language"])
        return torch.where(made == 0, language, torch.where(made == 1, inputs["task"], untimed))
