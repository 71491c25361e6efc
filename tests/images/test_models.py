"""Tiny Gemma 3 and LLaVA give what transformers does, and an image is one request's own."""

import json
import shutil
import threading
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from qsample import LLM, SamplingParams, export
from qsample.backends.onnxruntime.vision import TileEncoder
from qsample.bundle import Bundle, write_manifest
from qsample.errors import ParameterError, QsampleError
from qsample.exporter.source import load_tokenizer
from qsample.exporter.vision import encoder
from qsample.exporter.vision.planning import plan_vision
from qsample.options import read_options
from qsample.runtime.callers import remote_caller
from qsample.store.checkpoint import find
from tests.images.models import Reference, drawn, reused_and_encoded, user
from tests.server.process import DEADLINE

GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=0, ignore_eos=True)
CIRCLE, SQUARE = drawn(), drawn("square", "blue", (40, 90))
REPLY = {"role": "assistant", "content": [{"type": "text", "text": "Red."}]}
CONVERSATIONS = [
    [user("No image")],
    [user(CIRCLE, "What?")],
    [user("x" * 236, SQUARE, "and", CIRCLE, "?")],  # Gemma's first image lies across the end of the first chunk
    [user("x" * 200), REPLY, user(CIRCLE)],  # and here LLaVA's does
    [user(CIRCLE, "What?"), REPLY, user("x" * 300, SQUARE)],
]


@pytest.fixture(scope="module")
def gemma(vision_bundle):
    return LLM(vision_bundle("gemma3"))


def only_portable(folder, target):
    copy, manifest = shutil.copytree(folder, target), Bundle(folder).manifest
    details = {name: graph for name, graph in manifest.graph_details.items() if graph.target == "portable"}
    write_manifest(copy, replace(manifest, graph_details=details, program=None))
    return copy


@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_each_target_gives_what_transformers_does(vision_checkpoint, vision_bundle, tmp_path, family):
    reference, folder = Reference(vision_checkpoint(family)), vision_bundle(family)
    reference.model.generation_config.eos_token_id = None
    prompts, tokens, logprobs = zip(*(reference.greedy(each, 5) for each in CONVERSATIONS), strict=True)
    image_token = Bundle(folder).manifest.vision.token_id
    assert any(prompt[255:257] == [image_token] * 2 for prompt in prompts)
    portable = only_portable(folder, tmp_path / "portable")
    for model, backend in ((folder, "native"), (folder, "onnxruntime"), (portable, "onnxruntime"), (folder, "torch")):
        llm = LLM(model, backend=backend, slots=3)
        assert [llm.chat_prompt(each) for each in CONVERSATIONS] == list(prompts)
        found = llm.chat(CONVERSATIONS, GREEDY)
        assert [done.token_ids for done in found] == list(tokens)
        np.testing.assert_allclose([done.logprobs for done in found], logprobs, atol=1e-4)
    assert llm.chat_prompt([{"role": "user", "content": "No image"}]) == prompts[0]


def test_a_quantized_tower_stays_near_the_source(vision_bundle):
    folder = vision_bundle("llava", quantize="int8", target="onnxruntime")
    assert "MatMulNBits" in str((folder / "model.onnxruntime.vision.onnx").read_bytes())
    scores = SamplingParams(max_tokens=1, prompt_logprobs=0, seed=0)
    rounded, exact, other = (
        np.array(LLM(model).chat([user(image, "What is it?")], scores)[0].prompt_logprobs[-20:])
        for model, image in ((folder, CIRCLE), (vision_bundle("llava"), CIRCLE), (vision_bundle("llava"), SQUARE))
    )
    assert np.abs(rounded - exact).mean() < np.abs(other - exact).mean() / 5


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_the_bits_do_not_depend_on_the_batch(vision_bundle, prefix_cache):
    alone = LLM(vision_bundle("gemma3"), slots=1, prefix_cache=False)
    seeded = replace(GREEDY, temperature=1, seed=3)
    conversations = [*CONVERSATIONS, *[CONVERSATIONS[2]] * 8]
    wanted = [alone.chat(each, seeded)[0] for each in conversations]
    assert LLM(vision_bundle("gemma3"), slots=8, prefix_cache=prefix_cache).chat(conversations, seeded) == wanted


def test_samples_and_beams_share_an_image(gemma):
    beams = gemma.chat(CONVERSATIONS[1], SamplingParams(num_beams=2, max_tokens=1))
    samples = gemma.chat(CONVERSATIONS[1], replace(GREEDY, n=3, max_tokens=1))
    assert [done.token_ids for done in [*beams, *samples]] == [
        gemma.chat(CONVERSATIONS[1], GREEDY)[0].token_ids[:1]
    ] * 4


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_only_the_same_image_is_reused(vision_bundle, backend):
    llm, fresh = (LLM(vision_bundle("llava"), backend=backend, prefix_cache=each) for each in (True, False))
    system = {"role": "system", "content": "Look closely, and be brief."}
    first, other = [system, user(CIRCLE, "What?")], [system, user(SQUARE, "What?")]
    prompt = llm.chat_prompt(first)
    assert prompt == llm.chat_prompt(other)
    image_start = prompt.index(llm._runner.manifest.vision.token_id)
    turn = [system, user(drawn(), "What?"), REPLY, user("Why?")]
    for messages, reused, encoded in ((first, 0, 1), (turn, len(prompt), 0), (other, image_start, 1)):
        done, *counts = reused_and_encoded(llm, messages, GREEDY)
        assert counts == [reused, encoded]
        assert done.token_ids == fresh.chat(messages, GREEDY)[0].token_ids


def test_a_stranger_learns_nothing_from_the_same_words_with_another_image(vision_bundle):
    llm, reused = LLM(vision_bundle("gemma3")), []
    for image in (CIRCLE, SQUARE, CIRCLE):
        prompt = llm.chat_prompt([user("A secret that is long enough", image)])
        with llm._runner.running(llm._runner.jobs(prompt, GREEDY, remote_caller(None, None, False))) as (job,):
            job.result.result()
        reused.append(job.request.reused)
    assert reused == [0, 0, len(prompt) - 1]


def test_an_image_neither_stalls_nor_fails_another_request(vision_bundle, monkeypatch):
    llm, begun, released = LLM(vision_bundle("gemma3")), threading.Event(), threading.Event()
    text = [user("A beginning that the two prompts share")]

    def stuck(*_):
        begun.set()
        released.wait(DEADLINE)
        raise MemoryError("no room")

    with monkeypatch.context() as patch:
        patch.setattr(TileEncoder, "__call__", stuck)
        with llm.stream(llm.chat_prompt([user("A beginning that the two prompts share", CIRCLE)]), GREEDY) as stream:
            assert begun.wait(DEADLINE)
            assert llm.chat(text, GREEDY)[0].finish_reason == "length" and not stream._job.result.done()
            released.set()
            assert stream.completion.error == "encoding an image failed: no room"
    assert llm.chat(CONVERSATIONS[1], GREEDY)[0].finish_reason == "length"


def test_the_image_tokens_in_a_message_stay_text(gemma):
    vision = gemma._runner.manifest.vision
    prompt = gemma.chat_prompt([user(vision.placeholder, CIRCLE, vision.token)])
    assert prompt.count(vision.token_id) == vision.tile_tokens


def test_an_image_outlasts_a_message_being_joined(gemma, vision_bundle, tmp_path):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
    (template := tmp_path / "text.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    with_text = LLM(vision_bundle("gemma3"), chat_template=template)
    for llm, options in ((gemma, {"tools": tools}), (gemma, {"continue_final_message": True}), (with_text, {})):
        found = [
            llm.chat([user(image, "What?")], replace(GREEDY, ignore_eos=False), **options)[0]
            for image in (CIRCLE, SQUARE)
        ]
        assert found[0].logprobs != found[1].logprobs


def test_refusals(gemma, llm):
    prompt = gemma.chat_prompt(CONVERSATIONS[1])
    calls = {
        r"content\[0\] is an image, and this model reads only text": lambda: llm.chat(CONVERSATIONS[1]),
        "only a user's message": lambda: gemma.chat([user(CIRCLE) | {"role": "system"}]),
        "may hold 16 images, got 17": lambda: gemma.chat([user(*[b"not looked at"] * 17)]),
        r"the image in messages\[0\].content\[1\] is not a PNG": lambda: gemma.chat([user("a", b"text")]),
        "16 times, and its images need 0": lambda: gemma.generate(list(prompt)),
        "is from another model": lambda: llm.generate(prompt),
    }
    for words, call in calls.items():
        with pytest.raises(ParameterError, match=words):
            call()


def test_a_text_only_export_is_that_of_a_checkpoint_with_no_images(vision_checkpoint, vision_bundle, tmp_path):
    bare = shutil.copytree(vision_checkpoint("llava"), tmp_path / "bare", ignore=shutil.ignore_patterns("processor*"))
    with pytest.warns(UserWarning, match="vision tower is left out, since the checkpoint has no preprocessor_config"):
        wanted = Bundle(export(bare, tmp_path / "wanted", target="portable"))
    found = Bundle(export(vision_checkpoint("llava"), tmp_path / "found", target="portable", text_only=True))
    assert found.manifest.graph_details == wanted.manifest.graph_details
    assert found.manifest.vision is None and not found.manifest.signature.token_widths
    operators = [sorted(node.op_type for node in ir.load(each.graph()).graph) for each in (found, wanted)]
    assert operators[0] == operators[1]
    messages = [{"role": "user", "content": "Hello"}]
    assert LLM(found.path).chat_prompt(messages) == LLM(vision_bundle("llava")).chat_prompt(messages)


@pytest.mark.parametrize(("is_older", "wanted"), [(False, "{% for m"), (True, "the processor's")])
def test_a_template_in_the_older_layout_replaces_only_the_tokenizers(vision_checkpoint, tmp_path, is_older, wanted):
    folder = shutil.copytree(vision_checkpoint("llava"), tmp_path / "copy")
    tokenizer = load_tokenizer(find(folder))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    if is_older:
        (folder / "chat_template.jinja").unlink()
    plan_vision(find(folder), read_options({}), tokenizer, 640)
    assert tokenizer.chat_template.startswith(wanted)


@pytest.mark.parametrize(
    ("options", "settings", "reason"),
    [
        ({"target": "webgpu"}, {}, "--target webgpu takes no images"),
        ({"batch_size": 2}, {}, "static shapes"),
        ({}, {"do_center_crop": False}, "a setting that qsample does not apply"),
    ],
)
def test_a_tower_that_would_not_be_right_is_left_out(vision_checkpoint, tmp_path, options, settings, reason):
    path = shutil.copytree(vision_checkpoint("llava"), tmp_path / "copy") / "processor_config.json"
    stated = json.loads(path.read_text())
    path.write_text(json.dumps(stated | {"image_processor": stated["image_processor"] | settings}))
    checkpoint = find(path.parent)
    with pytest.warns(UserWarning, match=reason):
        assert plan_vision(checkpoint, read_options(options), load_tokenizer(checkpoint), 640) is None


def test_the_exports_check_covers_the_tower(vision_checkpoint, tmp_path, monkeypatch):
    expectation = encoder._expectation
    monkeypatch.setattr(
        encoder, "_expectation", lambda *given: (found := expectation(*given))._replace(tile=found.tile[::-1].copy())
    )
    with pytest.raises(QsampleError, match="disagrees with the source model"):
        export(vision_checkpoint("llava"), tmp_path / "out", target="portable")
