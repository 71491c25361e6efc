"""`Transcriber`: speech to text from a bundle."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from qsample.audio.samples import Audio
from qsample.audio.transcript import Transcript
from qsample.bundle import SPEECH
from qsample.bundle.speech import TRANSCRIBE
from qsample.errors import ParameterError, QsampleError
from qsample.params import SamplingParams, check_list
from qsample.runtime.dictation import Dictation, Settings
from qsample.runtime.runner import Runner

Recording = str | os.PathLike[str] | np.ndarray


class Transcriber:
    """Transcribes with `model`: a speech bundle, or anything `export` makes one of. All threads share one batch."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        backend: str = "auto",
        slots: int | None = None,
        threads: int | None = None,
        device: str | None = None,
    ) -> None:
        self._runner = Runner(model, backend=backend, slots=slots, threads=threads, device=device, kinds=(SPEECH,))

    def transcribe(
        self,
        audio: Recording | Sequence[Recording],
        params: SamplingParams | None = None,
        language: str | None = None,
        *,
        task: str = TRANSCRIBE,
        timestamps: bool = True,
        prompt: str | None = None,
        track: int | None = None,
        progress: bool = False,
    ) -> list[Transcript]:
        """Transcribe each path or array, in order. An unreadable recording gets an `error`, and the rest finish."""
        is_one = isinstance(audio, str | os.PathLike | np.ndarray)
        recordings: list[Any] = [audio] if is_one else check_list("audio", audio, 2**31)
        for index, each in enumerate(recordings):
            if not isinstance(each, str | os.PathLike | np.ndarray):
                raise ParameterError(f"audio[{index}] must be a path or a numpy array, got {each!r:.60}", field="audio")
        params = SamplingParams() if params is None else params
        settings = Settings(params, language, task, bool(timestamps), prompt, track)
        return list(transcribe_each(self._runner, recordings, settings, progress))


def transcribe_each(
    runner: Runner, recordings: Sequence[Audio], settings: Settings, progress: bool
) -> Iterator[Transcript]:
    """Yield the transcripts of `recordings` in order, each as soon as it is done."""
    Dictation(runner, settings)  # refuses bad settings before any recording is read
    running: set[Dictation] = set()
    is_over = False

    def one(index: int, audio: Audio) -> Transcript:
        running.add(dictation := Dictation(runner, settings))
        if is_over:
            dictation.cancel()
        try:
            return dictation.run(audio, advance)
        except QsampleError as error:
            advance(1)
            name = os.fspath(audio) if isinstance(audio, str | os.PathLike) else f"audio[{index}]"
            return Transcript(error=f"{name}: {error}")
        finally:
            running.discard(dictation)

    def advance(share: float) -> None:
        bar.update(min(share, len(recordings) - bar.n))

    layout = "transcribe {percentage:3.0f}% |{bar:20}| [{elapsed}<{remaining}]"
    with tqdm(total=len(recordings), disable=None if progress else True, bar_format=layout, leave=False) as bar:
        pool = ThreadPoolExecutor(runner.slots)
        try:
            yield from pool.map(one, range(len(recordings)), recordings)
        finally:
            is_over = True
            for dictation in list(running):
                dictation.cancel()
            pool.shutdown(cancel_futures=True)
