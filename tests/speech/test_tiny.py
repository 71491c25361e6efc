"""A random Whisper, whose sampled tokens meet every rule, against transformers' own model and processors."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from qsample import LLM, QsampleError, SamplingParams, Transcriber, export
from qsample.audio.spectrogram import probe_features
from qsample.bundle import Bundle
from qsample.runtime import dictation
from qsample.runtime.request import Window, make_requests
from qsample.runtime.worker import Job
from qsample.verify.checks import verify
from tests.backends.stand_ins import STAND_IN_BACKENDS, stand_in_gpu
from tests.backends.test_plan import assert_builds

END, START, TRANSCRIBE, NO_SPEECH, UNTIMED = 256, 257, 262, 265, 266
NOISE = np.float32(np.random.default_rng(0).normal(size=16000) * np.linspace(0, 0.5, 16000) ** 2)  # it swells


def assert_follows_the_rules(transcriber, folder, tolerance=1e-4):
    """Each token's log-probability is that among the tokens that transformers' processors allow."""
    runner, rules = transcriber._runner, json.loads((folder / "generation_config.json").read_text())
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


@pytest.mark.parametrize(
    ("name", "backend"), [("whisper", "native"), ("whisper", "onnxruntime"), ("whisper.en", "native")]
)
def test_the_rules_are_transformers(checkpoint, bundle, name, backend):
    assert_follows_the_rules(Transcriber(bundle(name), backend=backend, slots=5), checkpoint(name))


@pytest.mark.parametrize("backend", STAND_IN_BACKENDS)
def test_on_a_device_with_stand_ins(checkpoint, bundle, backend):
    options = {"target": "tensorrt", "dtype": "float32"} if backend == "tensorrt" else {}
    with stand_in_gpu() as gpu:
        transcriber = Transcriber(gpu.compiled(bundle("whisper", **options)), backend=backend, slots=3)
        assert_follows_the_rules(transcriber, checkpoint("whisper"))


@pytest.mark.openvino
def test_on_openvino(checkpoint, bundle):
    assert_follows_the_rules(Transcriber(bundle("whisper", target="openvino"), slots=3), checkpoint("whisper"))


@pytest.mark.tensorrt
@pytest.mark.parametrize("options", [{}, {"target": "tensorrt", "quantize": "int8"}], ids=str)
def test_both_graphs_build_plans(bundle, tmp_path, options):
    assert_builds(bundle("whisper", **options), tmp_path)
    assert (tmp_path / "bundle" / "model.plan.encoder").stat().st_size > 100_000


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
    "bad", [{"language": "xx"}, {"task": "sing"}, {"prompt": 3}, {"params": SamplingParams(num_beams=2)}], ids=str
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
