"""Transcribe one recording window by window, on the caller's thread. Each window is a job in the shared batch."""

import zlib
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from qsample.audio.activity import find_sound
from qsample.audio.samples import Audio, blocks
from qsample.audio.spectrogram import Spectrogram
from qsample.audio.transcript import Segment, Transcript, split_window
from qsample.bundle.speech import HOP, SAMPLE_RATE, TRANSCRIBE
from qsample.errors import ParameterError
from qsample.params import PARAMETERS, SPEECH_NAMES, SamplingParams, check_choice, check_int
from qsample.runtime.request import Window, make_requests
from qsample.runtime.runner import Runner
from qsample.runtime.worker import Job
from qsample.text.tokenizer import check_text

# Whisper's own thresholds. A window is decoded again at a higher temperature if its text is repetitive or unlikely.
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
MAX_COMPRESSION, MIN_LOGPROB, MAX_NO_SPEECH = 2.4, -1.0, 0.6
SHORTEST_WINDOW = 300  # in frames: a window whose text does not fit is halved, down to this length
FRAME_SECONDS = HOP / SAMPLE_RATE


@dataclass(frozen=True)
class Settings:
    params: SamplingParams
    language: str | None = None
    task: str = TRANSCRIBE
    timestamps: bool = True
    prompt: str | None = None
    track: int | None = None
    max_seconds: int | None = None


class _Attempt(NamedTuple):
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    is_cut: bool  # the text was acceptable, but ran out of room before its end


class Dictation:
    def __init__(self, runner: Runner, settings: Settings) -> None:
        """Check `settings` against the model, and prepare to transcribe one recording."""
        assert runner.manifest.speech is not None
        self._runner, self._settings, self._speech = runner, settings, runner.manifest.speech
        self._tokenizer = runner.preparation.needs_tokenizer()
        self._half_context = max(1, runner.manifest.max_context // 2)  # the limit on prompt and on output
        self._prompt = self._encode_prompt(settings.prompt)
        make_requests(self._prompt, settings.params, runner.manifest)
        for name, parameter in PARAMETERS.items():
            if name not in SPEECH_NAMES and not parameter.is_neutral(getattr(settings.params, name)):
                raise ParameterError(
                    f"{name} does not apply to speech, which takes {', '.join(SPEECH_NAMES)}", field=name
                )
        check_choice("task", settings.task, tuple(self._speech.tasks))
        if settings.track is not None:
            check_int("track", settings.track, 1, 2**63 - 1)
        self.language = settings.language if self._speech.languages else settings.language or "en"
        if self.language is not None:
            check_choice("language", self.language, tuple(self._speech.languages) or ("en",))
        self._job: Job | None = None
        self._is_cancelled = False

    def cancel(self) -> None:
        """Stop the transcription. Any thread may call this."""
        self._is_cancelled = True
        self._runner.worker.cancel([self._job] if self._job else [])

    def run(self, audio: Audio, progress: Callable[[float], None] = lambda _: None) -> Transcript:
        """Transcribe `audio`, calling `progress` with the fraction of the recording that each window adds."""
        segments: list[Segment] = []
        with closing(blocks(audio, self._settings.track, self._settings.max_seconds)) as samples:
            spectrogram = Spectrogram(map(self._unless_cancelled, samples), self._speech.mel_bins)
        with closing(spectrogram):
            start, total = 0, spectrogram.frames
            while start < total:
                frames, has_sound = find_sound(spectrogram.powers(start)[: total - start])
                if has_sound:
                    found, frames = self._transcribe_window(spectrogram, start, frames)
                    segments += found
                start += frames
                progress(frames / total)
        text = self._text([token for segment in segments for token in segment.token_ids]).strip()
        return Transcript(text, segments, self.language, spectrogram.samples / SAMPLE_RATE)

    def _unless_cancelled(self, block: np.ndarray) -> np.ndarray:
        if self._is_cancelled:
            raise CancelledError
        return block

    def _transcribe_window(self, spectrogram: Spectrogram, start: int, frames: int) -> tuple[list[Segment], int]:
        """The segments of the window at frame `start`, and how many of its `frames` they account for."""
        attempt = self._decode(spectrogram.window(start, frames), start)
        if attempt is None:
            return [], frames
        parts, reach = split_window(attempt.tokens, self._speech.first_timestamp, frames, attempt.is_cut)
        if attempt.is_cut and reach >= frames >= 2 * SHORTEST_WINDOW:  # no timestamp says where to resume
            return self._transcribe_window(spectrogram, start, frames // 2)
        figures = attempt.temperature, attempt.avg_logprob, attempt.compression_ratio, attempt.no_speech_prob
        segments = []
        for part in parts:
            begin, end = (round((start + min(frame, frames)) * FRAME_SECONDS, 2) for frame in (part.start, part.end))
            text, tokens = self._text(part.tokens), part.tokens
            if part.start == part.end or not text.strip():
                text, tokens = "", []
            segments.append(Segment(begin, end, text, tokens, start, *figures))
        return segments, min(reach, frames)

    def _decode(self, features: np.ndarray, start: int) -> _Attempt | None:
        """Decode a window at rising temperatures until its text is acceptable. Returns None if it has no speech."""
        params = self._settings.params
        for number, temperature in enumerate(TEMPERATURES if params.temperature is None else [params.temperature]):
            seed = ((params.seed or 0) + start * len(TEMPERATURES) + number) % 2**64
            attempt, language = self._attempt(features, replace(params, temperature=temperature, seed=seed, logprobs=0))
            is_unlikely = attempt.avg_logprob < MIN_LOGPROB
            if is_unlikely and attempt.no_speech_prob > MAX_NO_SPEECH:
                return None
            if not is_unlikely and attempt.compression_ratio <= MAX_COMPRESSION:
                break
        else:  # a text that repeats itself would fill any room
            attempt = attempt._replace(is_cut=False)
        self.language = self.language or language
        return attempt

    def _attempt(self, features: np.ndarray, params: SamplingParams) -> tuple[_Attempt, str | None]:
        """Decode a window once. Also returns the code of the language that it was decoded in."""
        speech, settings = self._speech, self._settings
        header = speech.header_length(settings.timestamps)
        params = replace(params, max_tokens=(params.max_tokens or self._half_context) + header)
        (request,) = make_requests(self._prompt, params, self._runner.manifest)
        inputs = {"task": speech.tasks[settings.task], "timestamps": int(settings.timestamps)}
        request.window = Window(features, inputs | {"language": speech.languages.get(str(self.language), -1)})
        self._job = Job(request, None)
        with self._runner.running([self._job]):
            if self._is_cancelled or self._job.result.result().finish_reason == "cancelled":
                raise CancelledError
        if request.failure is not None:
            raise request.failure
        output = request.tokens[request.prompt_length :]
        tokens = [token for token in output[header:] if token != speech.end]
        text = self._text(tokens).encode()
        figures = fmean(request.logprobs[header:] or [0]), len(text) / len(zlib.compress(text)), request.no_speech_prob
        is_cut = request.finish_reason == "length" and settings.params.max_tokens is None
        language = next((code for code, token in speech.languages.items() if token == output[0]), None)
        return _Attempt(tokens, params.temperature or 0.0, *figures, is_cut), language

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._speech.end])

    def _encode_prompt(self, text: str | None) -> list[int]:
        """The ids that start the decoder. A long prompt keeps only its end, to leave half of the context free."""
        if not isinstance(text, str | None):
            raise ParameterError(f"prompt must be a string, got {text!r:.60}", field="prompt")
        if not (text := check_text(text or "", "prompt").strip()):
            return [self._speech.start]
        ids = self._tokenizer.literal.encode(" " + text[-self._tokenizer.max_characters :])
        ids = [token for token in ids if token < self._speech.end][-max(1, self._half_context - 1) :]
        return [self._speech.previous, *ids, self._speech.start]
