"""The parts of an export that only a speech model has: its limits on options, and its special tokens."""

from dataclasses import replace
from typing import Any

import torch

from qsample.audio.spectrogram import probe_features
from qsample.bundle.speech import FRAMES, TRANSCRIBE, TRANSLATE, Speech
from qsample.errors import ParameterError, QsampleError
from qsample.nn.speech import Listener
from qsample.nn.speech_rules import Bans
from qsample.options import OPTIONS, Options
from qsample.store.checkpoint import Checkpoint

_MULTILINGUAL = 51865  # the smallest vocabulary of a multilingual Whisper
_LATEST_START = 50  # one second, counted in timestamps
_NOT_FOR_SPEECH = (
    *("speculative_tokens", "batch_size", "prefill_length"),
    *("coarse_head", "calibration", "sparsity"),
    *("pipeline_parallel", "tensor_parallel", "processors"),
)


def check_speech_options(options: Options) -> None:
    for name in _NOT_FOR_SPEECH:
        if getattr(options, name) != OPTIONS[name].default:
            raise ParameterError(f"{name} does not apply to a speech model", field=name)


def listener(whisper: Any, checkpoint: Checkpoint, tokenizer: Any) -> Listener:
    config = whisper.config
    stated = checkpoint.read_json("config.json") | checkpoint.read_json("generation_config.json")
    ids = {} if tokenizer is None else tokenizer.get_vocab()
    try:
        names = ("endoftext", "startoftranscript", "startofprev", "notimestamps", TRANSLATE, TRANSCRIBE)
        end, start, previous, untimed, translate, transcribe = (ids[f"<|{name}|>"] for name in names)
    except KeyError as error:
        raise QsampleError(f"{checkpoint.name} needs Whisper's tokenizer, with the token {error.args[0]}") from None
    if 2 * config.max_source_positions != FRAMES:
        raise QsampleError(f"{checkpoint.name} has a window of its own length, and qsample takes Whisper's 30 seconds")
    speech = Speech(config.num_mel_bins, end, start, previous, untimed + 1, {}, {TRANSCRIBE: transcribe})
    if stated.get("is_multilingual", config.vocab_size >= _MULTILINGUAL):
        languages = {name[2:-2]: ids[name] for name in sorted(ids) if start < ids[name] < translate}
        speech = replace(speech, languages=languages, tasks=speech.tasks | {TRANSLATE: translate})
    always, at_first = (stated.get(name) or [] for name in ("suppress_tokens", "begin_suppress_tokens"))
    if not all(type(token) is int and 0 <= token < config.vocab_size for token in [*always, *at_first]):
        raise QsampleError(f"{checkpoint.name} suppresses a token that is not in its vocabulary")
    # Whisper's own decoder has these rules whatever the checkpoint says, and fine-tunes often leave them out.
    controls = [start, translate, transcribe, *range(transcribe + 1, untimed)]  # up to the token for no speech
    latest_start = stated.get("max_initial_timestamp_index")
    blank = tokenizer.encode(" ", add_special_tokens=False)
    bans = Bans([*always, *controls], [*at_first, *blank, end], _LATEST_START if latest_start is None else latest_start)
    return Listener(whisper, speech, bans, torch.from_numpy(probe_features(config.num_mel_bins))[None])
