"""A random Whisper, whose sampled tokens meet every rule, against transformers' own model and processors."""

import json
import shutil
import tempfile
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import torch
import transformers
from click.testing import CliRunner

from qsample import LLM, QsampleError, SamplingParams, Transcriber, export
from qsample.audio.spectrogram import probe_features
from qsample.audio.transcript import Transcript
from qsample.bundle import Bundle
from qsample.cli import main
from qsample.runtime import dictation
from qsample.runtime.request import Window, make_requests
from qsample.runtime.worker import Job
from qsample.verify.checks import verify
from tests.backends.stand_ins import STAND_IN_BACKENDS, stand_in_gpu
from tests.server.process import NAME, official_client, serving
from tests.speech.recordings import encoded

END, START, TRANSCRIBE, NO_SPEECH, UNTIMED = 256, 257, 262, 265, 266
SPACE, CONTROLS = 220, [START, 261, TRANSCRIBE, 263, 264, NO_SPEECH]
NOISE = np.float32(np.random.default_rng(0).normal(size=16000) * np.linspace(0, 0.5, 16000) ** 2)  # it swells


def assert_follows_the_rules(transcriber, folder, tolerance=1e-4):
    """Each token's log-probability is that among the tokens that transformers' processors allow."""
    runner, rules = transcriber._runner, json.loads((folder / "generation_config.json").read_text())
    rules = {"max_initial_timestamp_index": 50, "begin_suppress_tokens": [], "suppress_tokens": []} | rules
    rules["begin_suppress_tokens"] += [SPACE, END]  # as openai/whisper has it, whatever the checkpoint says
    rules["suppress_tokens"] += CONTROLS
    model, jobs = transformers.WhisperForConditionalGeneration.from_pretrained(folder), []
    for seed in range(12):
        early = dict.fromkeys(range(UNTIMED + 1, UNTIMED + 300), 4 * (seed % 3))  # so that many timestamps fit
        params = SamplingParams(seed=seed, max_tokens=8 + 3 * seed, logprobs=0, logit_bias=early)
        (request,) = make_requests([264, 9, START][seed % 4 * 2 % 4 :], params, runner.manifest)
        inputs = {"task": TRANSCRIBE, "language": (-1, 260)[seed % 5 == 0], "timestamps": int(seed % 4 > 0)}
        request.window = Window(np.roll(probe_features(80), 99 * seed, 1), inputs)
        jobs.append(Job(request, None))
    with runner.running(jobs):
        for job in jobs:
            job.result.result()

    pairs = 0
    for request in (job.request for job in jobs):
        (features, inputs), ids, start = request.window, torch.tensor([request.tokens]), request.prompt_length
        with torch.no_grad():
            logits = model(torch.tensor(features)[None], decoder_input_ids=ids).logits[0]
        language = 258 + int(logits[start - 1, 258:261].argmax()) if inputs["language"] < 0 else inputs["language"]
        header = [language, TRANSCRIBE] * rules["is_multilingual"] + [UNTIMED] * (not inputs["timestamps"])
        first = start + len(header)
        assert request.tokens[start:first] == header
        assert request.no_speech_prob == pytest.approx(float(logits[start - 1].softmax(-1)[NO_SPEECH]), rel=1e-3)
        processors = transformers.LogitsProcessorList(
            [
                transformers.SuppressTokensAtBeginLogitsProcessor(rules["begin_suppress_tokens"], first),
                transformers.SuppressTokensLogitsProcessor(rules["suppress_tokens"]),
                *[transformers.WhisperTimeStampLogitsProcessor(SimpleNamespace(**rules), first)] * inputs["timestamps"],
            ]
        )
        for at in range(first, ids.shape[1]):
            expected = processors(ids[:, :at], logits[None, at - 1]).log_softmax(-1)[0, ids[0, at]]
            assert request.logprobs[at - start] == pytest.approx(float(expected), abs=tolerance)
            pairs += inputs["timestamps"] and bool(ids[0, at - 1 : at + 1].min() > UNTIMED)
    assert pairs > 10


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_the_rules_are_transformers(checkpoint, bundle, backend):
    assert_follows_the_rules(Transcriber(bundle("whisper"), backend=backend, slots=5), checkpoint("whisper"))


@pytest.mark.parametrize("has_rules", [True, False])
def test_an_english_model_follows_its_rules_or_else_the_default_ones(checkpoint, tmp_path, has_rules):
    """The defaults limit the control tokens and the first timestamp. Both cases have one config, and so one trace."""
    folder = shutil.copytree(checkpoint("whisper.en"), tmp_path / "checkpoint")
    if not has_rules:
        stated = {"is_multilingual": False, "no_timestamps_token_id": UNTIMED, "eos_token_id": END}
        (folder / "generation_config.json").write_text(json.dumps(stated))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"suppress_tokens": None, "begin_suppress_tokens": None}))
    assert_follows_the_rules(Transcriber(export(folder, tmp_path / "bundle"), backend="native", slots=5), folder)


@pytest.mark.parametrize("backend", STAND_IN_BACKENDS)
def test_on_a_device_with_stand_ins(checkpoint, bundle, backend):
    options = {"target": "tensorrt", "dtype": "float32"} if backend == "tensorrt" else {}
    with stand_in_gpu() as gpu:
        transcriber = Transcriber(gpu.compiled(bundle("whisper", **options)), backend=backend, slots=3)
        assert_follows_the_rules(transcriber, checkpoint("whisper"))


@pytest.mark.openvino
def test_on_openvino(checkpoint, bundle):
    assert_follows_the_rules(Transcriber(bundle("whisper", target="openvino"), slots=3), checkpoint("whisper"))


def test_verify_passes_it_and_fails_it_against_another_encoder(checkpoint, bundle, tmp_path):
    assert verify(Bundle(bundle("whisper"))).passed
    model = transformers.WhisperForConditionalGeneration.from_pretrained(checkpoint("whisper"))
    model.model.encoder.layer_norm.bias.data += 0.1
    model.save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (tmp_path / name).write_bytes((checkpoint("whisper") / name).read_bytes())
    assert not verify(Bundle(bundle("whisper")), checkpoint=str(tmp_path)).passed


def test_an_unlikely_window_is_tried_hotter_and_the_same_each_time(bundle, monkeypatch):
    transcriber, params = Transcriber(bundle("whisper"), slots=2), SamplingParams(max_tokens=9)
    first, second = transcriber.transcribe([NOISE, NOISE], params, timestamps=False)
    assert first == second and first.segments[0].temperature == 1
    assert 0 < sum(len(segment.token_ids) for segment in first.segments) <= 9
    assert transcriber.transcribe(NOISE, SamplingParams(max_tokens=9, seed=1), timestamps=False) != [first]
    monkeypatch.setattr(dictation, "MAX_NO_SPEECH", 0)
    assert transcriber.transcribe(NOISE, params)[0].segments == []


def forcing(*tokens):
    return SamplingParams(temperature=0, logit_bias=dict.fromkeys(tokens, 100))


def test_a_windows_text_takes_at_most_half_of_the_context(bundle):
    (transcript,) = Transcriber(bundle("whisper")).transcribe(NOISE, forcing(202), timestamps=False)
    assert [segment.token_ids for segment in transcript.segments] == [[202] * 32]


def test_a_segment_with_no_text_is_blanked(bundle):
    (transcript,) = Transcriber(bundle("whisper")).transcribe(NOISE, forcing(SPACE))
    assert {(segment.text, *segment.token_ids) for segment in transcript.segments} == {("",)}


def run(bundle, *arguments):
    command = ["transcribe", "--model", bundle, "--max-tokens", "5", "--temperature", "0", *arguments]
    return CliRunner().invoke(main, list(map(str, command)), catch_exceptions=False)


def test_the_command_keeps_a_file_that_exists_unless_told_otherwise(bundle, tmp_path):
    (tmp_path / "a.wav").write_bytes(encoded(NOISE))
    (tmp_path / "a.srt").write_text("mine")
    arguments = [tmp_path / "a.wav", "--format", "srt", "-o", tmp_path]
    refused = run(tmp_path / "no model is opened", *arguments)
    assert refused.exit_code == 1 and "a.srt exists. Give --overwrite" in refused.stderr
    assert (tmp_path / "a.srt").read_text() == "mine"
    assert run(bundle("whisper"), *arguments, "--overwrite").exit_code == 0
    assert (tmp_path / "a.srt").read_text().startswith("1\n00:00:0")


def test_the_command_keeps_a_file_that_is_made_while_it_works(bundle, tmp_path, monkeypatch):
    def meanwhile(*_):
        (tmp_path / "a.txt").write_text("mine")
        return Transcript("theirs")

    monkeypatch.setattr(dictation.Dictation, "run", meanwhile)
    assert run(bundle("whisper"), "a.wav", "-o", tmp_path).exit_code == 1
    assert (tmp_path / "a.txt").read_text() == "mine"


@pytest.mark.parametrize("other", ["a.mp3", "elsewhere/a.wav", "A.wav"])
def test_the_command_refuses_two_recordings_for_one_file(tmp_path, other):
    refused = run(tmp_path / "no model is opened", "a.wav", other, "-o", tmp_path, "--overwrite")
    assert refused.exit_code == 1 and "2 of the files would be written to" in refused.stderr


def test_the_command_asks_which_track(bundle, tmp_path):
    (tmp_path / "call.mka").write_bytes(encoded(NOISE * 0, NOISE, container="matroska"))
    refused, chosen = (run(bundle("whisper"), tmp_path / "call.mka", *more) for more in ([], ["--track", 2]))
    assert refused.exit_code == 1 and "call.mka: it has 2 audio tracks. Choose one with --track" in refused.stderr
    assert chosen.exit_code == 0 and chosen.stdout.strip()


def test_a_full_temporary_disk_gives_a_message(bundle, tmp_path, monkeypatch):
    (tmp_path / "long.wav").write_bytes(encoded(np.tile(NOISE, 70)))
    folder = bundle("whisper")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "w+b"))  # noqa: SIM115
    result = run(folder, tmp_path / "long.wav")
    assert result.exit_code == 1
    assert "long.wav: cannot write to the temporary folder: No space left on device" in result.stderr


def test_the_server_names_the_language_and_refuses_what_it_cannot_hear_whole(bundle):
    webm, call = {"container": "webm", "codec": "libopus"}, encoded(NOISE * 0, NOISE, container="matroska")
    with serving(bundle("whisper")) as server:
        audio = official_client(server).audio
        fields = {"model": NAME, "response_format": "verbose_json", "extra_body": {"track": 2, "max_tokens": 5}}
        assert audio.transcriptions.create(file=("a", call), language="de", **fields).language == "german"
        assert audio.translations.create(file=("a", call), **fields).language == "english"
        refused = [
            (call, "track", "it has 2 audio tracks"),
            (encoded(np.tile(NOISE, 4), **webm)[:15000], "file", "seconds to its stated end, at 4.0"),
            (encoded(NOISE, **webm, pause=(0.5, 3 * 3600)), "file", "over the limit of 7200 seconds"),
            (encoded(NOISE, **webm, pause=(0.5, 10**7), is_piped=True), "file", "over the limit of 7200 seconds"),
        ]
        for content, param, reason in refused:
            with pytest.raises(openai.BadRequestError, match=reason) as caught:
                audio.transcriptions.create(model=NAME, file=("a", content))
            assert caught.value.param == param


def test_a_bad_recording_fails_alone(bundle, tmp_path):
    given = [tmp_path / "missing.wav", tmp_path, np.zeros((2, 9)), np.zeros(0), np.full(9, np.nan), NOISE]
    *failed, fine = Transcriber(bundle("whisper")).transcribe(given, SamplingParams(temperature=0, max_tokens=5))
    assert fine.error is None and fine.duration == 1
    reasons = [
        "missing.wav: it cannot be read",
        f"{tmp_path.name}: it cannot",
        "[2]: an array must",
        "[3]: it is empty",
        "finite",
    ]
    assert [reason in each.error for reason, each in zip(reasons, failed, strict=True)] == [True] * 5


@pytest.mark.parametrize(
    "bad",
    [{"language": "xx"}, {"task": "sing"}, {"prompt": 3}, {"track": 0}, {"params": SamplingParams(num_beams=2)}],
    ids=str,
)
def test_a_bad_setting_is_named(bundle, bad):
    with pytest.raises(QsampleError) as caught:
        Transcriber(bundle("whisper")).transcribe(NOISE, **bad)
    assert caught.value.field == next(iter(bad)).replace("params", "num_beams")


def test_each_kind_of_model_refuses_the_others_input_before_any_export(checkpoint, bundle):
    for model in (checkpoint("whisper"), bundle("whisper")):
        with pytest.raises(QsampleError, match="takes audio and not text"):
            LLM(model)
    for model in (checkpoint("llama"), bundle("llama")):
        with pytest.raises(QsampleError, match="takes text and not audio"):
            Transcriber(model)


@pytest.mark.parametrize("options", [{"speculative_tokens": 2}, {"target": "webgpu"}, {"batch_size": 2}], ids=str)
def test_what_a_speech_model_cannot_have_is_refused(checkpoint, tmp_path, options):
    with pytest.raises(QsampleError, match="a speech model"):
        export(checkpoint("whisper"), tmp_path / "out", **options)
