"""What a speech bundle's manifest says of its model. The numbers here are Whisper's own, for every size of it."""

from dataclasses import dataclass

SAMPLE_RATE = 16000
HOP = 160  # samples from one frame of features to the next
FRAMES = 3000  # frames of features in a window of audio
FRAMES_A_STAMP = 2  # frames from one timestamp token to the next
TRANSCRIBE, TRANSLATE = "transcribe", "translate"


@dataclass(frozen=True)
class Speech:
    """A speech model's number of mel bins, and the ids of its special tokens."""

    mel_bins: int
    end: int  # the ids below it are text
    start: int  # the last token of a prompt
    previous: int  # goes before any text in a prompt
    first_timestamp: int
    languages: dict[str, int]  # keyed by language code. Empty for a model that knows only English.
    tasks: dict[str, int]

    def header_length(self, timestamps: bool) -> int:
        """The number of tokens that the graph forces first: the language, the task and any no-timestamps token."""
        return 2 * bool(self.languages) + (not timestamps)
