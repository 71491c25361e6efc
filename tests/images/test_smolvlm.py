"""The real SmolVLM-256M, end to end. To save time, its processor is told to cut a picture into fewer tiles."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from qsample import LLM, SamplingParams, export
from tests.images.models import SMOLVLM, Reference, drawn, reused_and_encoded, user

GREEDY = SamplingParams(temperature=0, max_tokens=16, logprobs=0)
CIRCLE, SQUARE = drawn("circle", "red", (640, 300)), drawn("square", "blue", (640, 300))


def check(folder, bundle):
    """Hold a float32 bundle to the checkpoint in `folder`."""
    reference, llm = Reference(folder), LLM(bundle, slots=8)
    one, two = [user(CIRCLE, "What colour is the circle?")], [user(CIRCLE, "and", SQUARE, "What do these show?")]
    prompt, tokens, _ = reference.greedy(one, GREEDY.max_tokens)
    assert llm.chat_prompt(one) == prompt
    first, *others = llm.chat([one] * 8, GREEDY)
    assert first.token_ids == tokens and "red" in first.text.lower()
    assert [replace(done, seed=first.seed) for done in others] == [first] * 7

    turn = [*one, {"role": "assistant", "content": first.text.strip()}, user("And its shape?")]
    _, reused, encoded = reused_and_encoded(llm, turn, GREEDY)
    assert reused >= len(prompt) and encoded == 0

    tiles = prompt.count(reference.model.config.image_token_id) // 64
    other = [user(SQUARE, "What colour is the circle?")]
    assert llm.chat_prompt(other) == prompt
    done, reused, encoded = reused_and_encoded(llm, other, GREEDY)
    assert (reused, encoded) == (0, tiles) and "blue" in done.text.lower()

    prompt, tokens, _ = reference.greedy(two, GREEDY.max_tokens)
    assert llm.chat_prompt(two) == prompt and llm.chat(two, GREEDY)[0].token_ids == tokens


@pytest.mark.large
def test_it_gives_the_greedy_tokens_of_transformers_and_reuses_only_the_same_image(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    for path in Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"])).glob("*.*"):
        if path.name == "preprocessor_config.json":
            (folder / path.name).write_text(json.dumps(json.loads(path.read_text()) | {"size": {"longest_edge": 1024}}))
        else:
            (folder / path.name).symlink_to(path)
    check(folder, export(folder, tmp_path / "bundle", target="onnxruntime"))
