"""The C library on ONNX Runtime's CPU provider, against `LLM` on the same back end."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from qsample import LLM
from qsample.bundle import Bundle
from qsample.text.tokenizer import Tokenizer
from tests.checkpoints import PIECES
from tests.processors.cases import EVERYTHING, OWN
from tests.sdk.graph_runs import (
    OK,
    STATIC,
    STORED,
    WITH_DRAFTS,
    Editable,
    assert_same,
    from_python,
    opener,
    run,
    some_ids,
    workload,
)

pytestmark = pytest.mark.system


@pytest.mark.parametrize(
    "options",
    [{}, {"no_control_flow": True}, WITH_DRAFTS, STATIC],
    ids=["default", "dense graph", "portable, with drafts", "static"],
)
def test_the_cpu_provider_gives_llms_tokens(built, bundle, options):
    folder, requests = bundle("llama", **options), workload()
    expected = from_python(folder, requests, "onnxruntime")
    for kind, slots in [("onnxruntime", 1), ("address", 3)]:
        found = run(built(kind), folder, requests, "--backend", "onnxruntime", "--slots", slots)
        assert_same(found, expected)
    assert any(each["cached_tokens"] for each in found)


@pytest.mark.parametrize("backend", ["onnxruntime", "native"])
def test_processors_run_in_the_graph_and_see_a_reused_prefix(built, bundle, backend):
    folder = bundle("llama", processors=EVERYTHING, speculative_tokens=4)
    dry = {"dry_multiplier": 0.8, "dry_allowed_length": 1, "dry_sequence_breakers": []}
    requests = workload(longest=40, extra=OWN, repeat_last_n=16, **dry)
    found = run(built("address"), folder, requests, "--backend", backend, "--slots", 3)
    assert_same(found, from_python(folder, requests, backend))
    assert any(each["cached_tokens"] for each in found)


def test_a_bundle_for_images_takes_text(built, vision_bundle):
    folder, requests = vision_bundle("gemma3"), workload(longest=40)
    found = run(built("address"), folder, requests, "--backend", "onnxruntime")
    assert_same(found, from_python(folder, requests, "onnxruntime"))


def test_recurrent_state_is_continued_and_never_rewound(built):
    folder, first = STORED / "format-3-program-hybrid", {"prompt": some_ids(20), "seed": 1, "max_tokens": 4}
    (reply,) = from_python(folder, [first], "onnxruntime")
    continued = first["prompt"] + reply.token_ids
    requests = [first, first | {"prompt": continued}, first | {"prompt": continued[:-1]}]
    found = run(built("address"), folder, requests, "--backend", "onnxruntime", "--slots", 1)
    assert_same(found, from_python(folder, requests, "onnxruntime"))
    assert [each["cached_tokens"] for each in found] == [0, 23, 0]


def test_a_ring_is_reused_only_as_far_back_as_it_reaches(built, bundle, tmp_path):
    edited, prompt = Editable(bundle("long-gemma4", speculative_tokens=4), tmp_path), some_ids(800)
    with edited.manifest() as manifest:
        del manifest["program"]
    back = manifest["graph_details"]["native"]["signature"]["state"][3]["ring"]
    lengths = [800, 801 - back, 800 - back]
    requests = [{"prompt": prompt[:length], "temperature": 0, "max_tokens": 1, "logprobs": 2} for length in lengths]
    found = run(built("onnxruntime"), edited.path, requests, "--slots", 1)
    assert_same(found, from_python(edited.path, requests, "onnxruntime", slots=1))
    assert [each["cached_tokens"] for each in found] == [0, 800 - back, 0]


def test_a_failed_request_leaves_no_nan_for_the_next_or_for_its_neighbour(built, bundle):
    poisoned, healthy = [3, 3, 3, 3, 3, PIECES.index("C")], [PIECES.index("A")]
    requests = [{"prompt": prompt, "temperature": 0} for prompt in (healthy, poisoned, healthy)]
    folder = bundle("scripted", target="portable")
    before, failed, after = run(built("address"), folder, requests, "--slots", 2, failures=1)
    assert failed["error"] == "the logits hold NaN or +inf"
    assert before["token_ids"] == after["token_ids"] == from_python(folder, requests[:1], "onnxruntime")[0].token_ids


@pytest.fixture(scope="module")
def stored_llm():
    """The stored bundles all have this one's chat template."""
    return LLM(STORED / "format-3", threads=1)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((f"format-1{kind}", "auto") for kind in ("", "-int4", "-static", "-speculative", "-truncating", "-tuned")),
        *((f"format-2{kind}", "auto") for kind in ("", "-truncating", "-tuned")),
        *(("format-3", backend) for backend in ("onnxruntime", "native")),
    ],
)
def test_a_stored_bundle_gives_its_tokens(built, stored_llm, name, backend):
    """They have no tables for text, so the prompts are given as ids."""
    file = STORED / ("repeating.jsonl" if "speculative" in name else "requests.jsonl")
    requests, tokenizer = [json.loads(line) for line in file.read_text().splitlines()], Tokenizer(Bundle(STORED / name))
    for request in requests:
        if "messages" in request:
            request["prompt"] = list(stored_llm.chat_prompt(request.pop("messages")))
        elif isinstance(request["prompt"], str):
            request["prompt"] = tokenizer.encode(request["prompt"])
    found = run(built("onnxruntime"), STORED / name, requests, "--backend", backend)
    assert [each["token_ids"] for each in found] == json.loads((STORED / f"{name}.json").read_text())


def test_caches_take_memory_only_where_they_are_written(built, bundle):
    def peak(slots):
        with opener(built("onnxruntime"), backend="onnxruntime", slots=slots) as attempt:
            assert attempt(bundle("llama")).code == OK
            return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{attempt.pid}/status").read_text())[1]) << 10

    state = json.loads((bundle("llama") / "qsample.json").read_text())["signature"]["state"]
    slot_bytes = sum(4 * np.prod(port["shape"][1:]) for port in state if port["role"] == "cache")
    assert peak(1024) - peak(2) < 0.05 * 1024 * slot_bytes
