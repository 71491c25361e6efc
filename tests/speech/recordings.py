"""Speech from espeak-ng, and files of it in each format."""

import io
import re
import subprocess
from fractions import Fraction
from importlib.resources import files
from pathlib import Path

import av
import numpy as np

from qsample.audio.samples import blocks

PROSE = " ".join((files("qsample") / "exporter" / "prose.txt").read_text(encoding="utf-8").split())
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


def samples_of(file, **options):
    """The samples of a file, which is given as a path or as its bytes."""
    return np.concatenate(list(blocks(io.BytesIO(file) if isinstance(file, bytes) else file, **options)))


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def encoded(*tracks, container="wav", codec="pcm_f32le", rate=16000, pause=None, is_piped=False, options=None):
    """A file's bytes. A track is [channels, samples] or [samples], at 16 kHz.

    With `pause=(at, seconds)`, the timestamps leap by that many seconds there.
    """
    file, tracks = Pipe() if is_piped else io.BytesIO(), [np.float32(np.atleast_2d(track)) for track in tracks]
    layouts = [{1: "mono", 2: "stereo", 6: "5.1"}.get(len(track), f"{len(track)} channels") for track in tracks]
    with av.open(file, "w", container, options=options or {}) as output:
        streams = [output.add_stream(codec, rate, layout=layout) for layout in layouts]
        for track, layout, stream in zip(tracks, layouts, streams, strict=True):
            packets = []
            for start in range(0, track.shape[1], 1600):
                frame = av.AudioFrame.from_ndarray(
                    track[:, start : start + 1600].T.reshape(1, -1).copy(), "flt", layout
                )
                frame.sample_rate, frame.pts, frame.time_base = 16000, start, Fraction(1, 16000)
                packets += stream.encode(frame)
            for packet in [*packets, *stream.encode(None)]:
                if pause and packet.pts * packet.time_base >= pause[0]:
                    packet.pts = packet.dts = packet.pts + int(pause[1] / packet.time_base)
                output.mux(packet)
    return file.getvalue()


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
