"""Speech from espeak-ng, and files of it in each format."""

import re
import subprocess
from importlib.resources import files
from pathlib import Path

import av
import numpy as np

from qsample.audio.samples import blocks

PROSE = " ".join((files("qsample") / "verify" / "prose.txt").read_text(encoding="utf-8").split())
SENTENCES = re.split(r"(?<=\.) ", PROSE)
# By suffix: the container, the codec, the rate and the channels.
FORMATS = {
    "wav": ("wav", "pcm_s24le", 44100, "5.1"),
    "flac": ("flac", "flac", 96000, "stereo"),
    "mp3": ("mp3", "libmp3lame", 44100, "stereo"),
    "m4a": ("ipod", "aac", 32000, "mono"),
    "ogg": ("ogg", "libopus", 48000, "stereo"),
}


def speak(text, path, voice="en-us"):
    subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", path, text], check=True)
    return Path(path)


def samples_of(path):
    return np.concatenate(list(blocks(path)))


def write(samples, path):
    container, codec, rate, layout = FORMATS[path.suffix[1:]]
    frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], "flt", "mono")
    frame.sample_rate = 16000
    with av.open(str(path), "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def word_error_rate(found, said):
    found, said = (re.findall(r"[\w']+", text.lower()) for text in (found, said))
    costs = list(range(len(found) + 1))
    for row, word in enumerate(said, 1):
        before, costs = costs, [row]
        for column, other in enumerate(found):
            costs.append(min(before[column] + (word != other), before[column + 1] + 1, costs[-1] + 1))
    return costs[-1] / len(said)
