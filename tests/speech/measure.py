"""Speed against faster-whisper, and word errors: python -m tests.speech.measure INT8_BUNDLE FLOAT32_BUNDLE CT2_FOLDER

Both decode greedily with timestamps, from the same samples, on every core. Of faster-whisper's two ways to take several
clips, one after another and as a batch, the faster counts.
"""

import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

from qsample import SamplingParams, Transcriber
from qsample.bench.isolated import Isolated
from qsample.bench.report import describe
from qsample.bench.rounds import OURS, SECONDS, Cell
from tests.speech.recordings import SENTENCES, samples_of, speak, word_error_rate

ROUNDS, THREADS = 5, 2


class Ours:
    def __init__(self, bundle):
        self.transcriber = Transcriber(bundle, threads=THREADS)

    def run(self, clips):
        return [each.text for each in self.transcriber.transcribe(clips, SamplingParams(temperature=0), "en")]


class Theirs:
    def __init__(self, folder, is_batched):
        import faster_whisper

        self.model = faster_whisper.WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=THREADS)
        self.batched = is_batched and faster_whisper.BatchedInferencePipeline(self.model)

    def run(self, clips):
        settings = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": False}
        if not self.batched:
            return ["".join(each.text for each in self.model.transcribe(clip, **settings)[0]) for clip in clips]
        edges = np.cumsum([0, *map(len, clips)]) / 16000
        spans = [{"start": start, "end": end} for start, end in pairwise(edges)]
        segments = self.batched.transcribe(np.concatenate(clips), clip_timestamps=spans, batch_size=8, **settings)[0]
        return [each.text for each in segments]


def timer(process, clips):
    def measure(_):
        start = time.perf_counter()
        process.call("run", clips)
        return {SECONDS: time.perf_counter() - start}

    return measure


def main(int8, float32, theirs):
    texts = [" ".join(SENTENCES[at : at + 2]) for at in range(0, len(SENTENCES), 2)]
    with tempfile.TemporaryDirectory() as folder:
        spoken = [(text, samples_of(speak(text, Path(folder) / "clip.wav"))) for text in texts]
    texts, clips = zip(*(pair for pair in spoken if len(pair[1]) < 30 * 16000), strict=True)
    processes = {OURS: Isolated(Ours, int8), "faster-whisper": Isolated(Theirs, theirs, False)}
    processes["faster-whisper, batched"] = Isolated(Theirs, theirs, True)
    for process in processes.values():
        process.call("run", clips[:1])
    for count in (1, 8):
        cell = Cell(f"{count} clips, {sum(map(len, clips[:count])) / 16000:.0f} s of speech", SECONDS)
        print(describe(cell.interleave({name: timer(each, clips[:count]) for name, each in processes.items()}, ROUNDS)))
    for name, process in {
        "int8": processes[OURS],
        "float32": Isolated(Ours, float32),
        "theirs": processes["faster-whisper"],
    }.items():
        rate = word_error_rate(" ".join(process.call("run", clips)), " ".join(texts))
        print(f"{name}: {100 * rate:.1f}% of {len(' '.join(texts).split())} words wrong")


if __name__ == "__main__":
    main(*sys.argv[1:])
