"""The npu target in Qualcomm's own compiler, and on its simulator of the NPU."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers
from click.testing import CliRunner

from qsample import LLM, LogitsSampler, QsampleError, SamplingParams, export, export_sampler
from qsample.backends import Setup, open_backend
from qsample.backends.qnn import contexts
from qsample.bundle import QNN_CONTEXT, Bundle
from qsample.cli import main
from qsample.nn import half_noise, noise
from qsample.signature import Status
from qsample.store.hub.contents import contents
from tests import portability, reference
from tests.backends import workload
from tests.exporter.test_families import generation_error, some_ids
from tests.runtime.test_speculation import drafting
from tests.split.shallow import shallow_smollm2
from tests.targets.test_npu import TINY, assert_agree, hard_inputs, in_float32

pytestmark = [pytest.mark.qnn, pytest.mark.filterwarnings("ignore:no Qualcomm NPU")]

ROWS, DRAWS = 20, 2000
ORDINARY = 160  # rows that are simulated whatever they hold. The simulator takes 10 ms for each
SHORTLISTED = ("greedy", "top-k", "min-p", "chat")  # the other kinds need the dense path on any target


def simulator(sampler_bundle, vocab):
    folder = sampler_bundle(vocab, target="npu", batch_size=ROWS, prefill_length=1)
    return open_backend("qnn", Bundle(folder), Setup(ROWS, threads=1))


@pytest.fixture(scope="module")
def backend(sampler_bundle):
    return simulator(sampler_bundle, portability.VOCAB)


def static(given, start):
    """ROWS of `given`, with its lists and masks at their static sizes."""
    inputs = {name: array[start : start + ROWS] for name, array in given.items()}
    for name, fill in (("logit_bias_ids", -1), ("logit_bias_values", 0), ("stop_token_ids", -1)):
        inputs[name] = np.pad(inputs[name], [(0, 0), (0, 32 - inputs[name].shape[1])], constant_values=fill)
    inputs["mask_index"] = np.where(inputs["mask_index"] < 0, -1, inputs["mask_index"] - start)
    if len(given["token_masks"]) == 1:
        inputs["token_masks"] = given["token_masks"].repeat(ROWS, 0)
    return inputs


def take(given, rows):
    return {name: array if name == "token_masks" else array[rows] for name, array in given.items()}


def draw(backend, given, monkeypatch):
    """Each row's token, and whether the simulator drew it itself."""
    tokens, on_npu = [], np.ones(len(given["seed"]), bool)

    def pending_rows(outputs):
        rows = np.flatnonzero(outputs["status"] == Status.PENDING)
        on_npu[start + rows] = False
        return rows

    monkeypatch.setattr("qsample.backends.runner.pending_rows", pending_rows)
    for start in range(0, len(on_npu), ROWS):
        inputs = static(given, start)
        for name, array in backend.state.items():
            array[:] = inputs.pop(name)
        tokens += backend.bind(range(ROWS), inputs)({})["tokens"][:, 0].tolist()
    return np.array(tokens), on_npu


def close_calls(given, tokens):
    """Which rows draw another token when their logits move by several times float16's rounding error."""
    nudge = np.float32(np.random.default_rng(0).normal(0, 0.02, given["logits"].shape))
    moved = [in_float32(given | {"logits": given["logits"] + each})["tokens"][:, 0] for each in (nudge, -nudge)]
    return (moved != tokens).any(0)


@pytest.mark.parametrize("kind", portability.KINDS)
def test_the_simulator_draws_the_cpus_token(backend, kind, monkeypatch):
    """Of DRAWS rows, the simulator gets the first few, and all those whose token a rounding error could change."""
    given = take(portability.feeds(kind), slice(DRAWS))
    expected = in_float32(given)["tokens"][:, 0]
    chosen = close_calls(given, expected) | (np.arange(DRAWS) < ORDINARY)
    chosen[np.flatnonzero(~chosen)[: -chosen.sum() % ROWS]] = True  # to fill the last batch
    tokens, on_npu = draw(backend, take(given, chosen), monkeypatch)
    share = on_npu[:ORDINARY].mean()
    print(f"{kind}: {(tokens == expected[chosen]).sum()} of {len(tokens)} agree. The NPU draws {share:.0%} itself")
    np.testing.assert_array_equal(tokens, expected[chosen])
    if kind in SHORTLISTED:
        assert share > 0.75  # half of the rows are full of ties, which float16 cannot tell from near ones


def test_a_top_p_that_float16_would_round_to_one_gives_the_cpus_token(backend):
    given = {name: array[:ROWS].copy() for name, array in portability.feeds("min-p").items()}
    given["top_p"][:] = 0.9999
    inputs = static(given, 0)
    for name, array in backend.state.items():
        array[:] = inputs.pop(name)
    np.testing.assert_array_equal(backend.bind(range(ROWS), inputs)({})["tokens"], in_float32(given)["tokens"])


def test_the_simulators_draws_pass_chi_square(sampler_bundle, monkeypatch):
    """Top-k keeps 50 tokens, so a row's best 64 logits give the distribution of all 700, for far less simulation."""
    given = take(portability.feeds("chat"), slice(DRAWS))
    best = np.sort(np.argsort(given["logits"][1, 0])[-64:])
    given |= {name: array.take(best, -1) for name, array in given.items() if array.shape[-1] == portability.VOCAB}
    given["logits"][:], given["input_ids"][:] = given["logits"][1], given["logits"][1].argmax()
    backend = simulator(sampler_bundle, len(best))
    tokens, on_npu = draw(backend, given, monkeypatch)
    np.testing.assert_array_equal(tokens, in_float32(given)["tokens"][:, 0])
    params = SamplingParams(**portability.SETTINGS["chat"])
    probs = reference.distribution(given["logits"][0, 0], params, output=given["input_ids"][0].tolist())
    print(f"p = {reference.chi_square(tokens, probs):.3f}, and the NPU drew {on_npu.sum()} itself")
    assert reference.chi_square(tokens, probs) > 1e-3 and on_npu.mean() > 0.75


@pytest.mark.parametrize(("vocab", "rows"), [(portability.VOCAB, 400), (17_000, 40)])
def test_the_simulator_leaves_what_it_cannot_hold_to_the_cpu(sampler_bundle, vocab, rows):
    backend, given = simulator(sampler_bundle, vocab), hard_inputs(vocab, rows, seed=0)
    names = [output.name for output in backend.sessions["step"].get_outputs()]
    runs = [backend.sessions["step"].run(None, static(given, start)) for start in range(0, rows, ROWS)]
    found = {name: np.concatenate(parts) for name, *parts in zip(names, *runs, strict=True)}
    assert assert_agree(found, in_float32(given)) > 0.3


def test_the_self_test_catches_a_sampler_that_is_not_safe_in_float16(monkeypatch, tmp_path):
    def cast_to_float(bits):
        value = -noise.exponential(bits).log()
        return half_noise.Bounds(value, value)

    monkeypatch.setattr(half_noise, "gumbel", cast_to_float)
    out = export_sampler(portability.VOCAB, tmp_path / "out", target="npu", prefill_length=1)
    with pytest.raises(QsampleError, match="samples wrongly"):
        LogitsSampler(out, backend="qnn")


def assert_one_partition(folder):
    for purpose in ("step", "decode"):
        graph = onnx.load(folder / QNN_CONTEXT / f"{purpose}.onnx").graph
        assert [node.op_type for node in graph.node] == ["EPContext"]


def test_a_large_vocabulary_compiles_as_one_partition_and_reaches_its_last_ids(tmp_path):
    out = tmp_path / "out"
    command = ["export-sampler", "--vocab-size", "262144", "-o", str(out), "--target", "npu", "--compile"]
    assert CliRunner().invoke(main, command).exit_code == 0
    assert_one_partition(out)
    sampler, logits = LogitsSampler(out, backend="qnn"), np.zeros((1, 262_144), np.float32)
    logits[0, [200_000, 262_143]] = 9, 10
    sampler.admit(0, SamplingParams(temperature=0, presence_penalty=2))
    assert [sampler.step(logits)[0] for _ in range(3)] == [262_143, 200_000, 262_143]


def test_smollm2s_layers_and_head_compile_as_one_partition(shared, tmp_path):
    out = export(shallow_smollm2(shared), tmp_path / "out", target="npu")
    contexts.compile_context(Bundle(out))
    assert_one_partition(out)


PROMPTS = [[5, 9, 30] * 4, [7, 8], [11] * 5]
PARAMS = [
    SamplingParams(seed=seed, max_tokens=6, ignore_eos=True, **{"logprobs": 0} | settings)
    for seed, settings in enumerate(workload.SETTINGS[:3])
]


@pytest.mark.parametrize(
    "options",
    [TINY, *(TINY | {"quantize": kind, "calibration": "none"} for kind in ("int8", "int4"))],
    ids=["float16", "int8", "int4"],
)
def test_a_tiny_model_generates_as_transformers_would(bundle, checkpoint, options):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("llama"), dtype=torch.float32)
    found = LLM(bundle("llama", **options), backend="qnn").generate(PROMPTS, PARAMS)
    for prompt, completion in zip(PROMPTS, found, strict=True):
        with torch.no_grad():
            logprobs = model(torch.tensor([prompt + completion.token_ids])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        errors = np.subtract(completion.logprobs, logprobs[range(6), completion.token_ids].numpy())
        assert np.abs(errors).max() < (0.5 if "quantize" in options else 0.02) * float(logprobs.std())


@pytest.mark.parametrize(("family", "length"), [("gpt-oss", 20), ("long-qwen2", 400)])
def test_sinks_experts_and_rings(bundle, checkpoint, family, length):
    llm = LLM(bundle(family, target="npu", max_context=512 if length > 20 else 64), backend="qnn")
    assert generation_error(llm, checkpoint(family), some_ids(length), count=3)[0] < 0.05


def test_drafts_and_constraints_change_no_token(bundle):
    folder = bundle("llama", **TINY)
    params = [
        SamplingParams(seed=0, regex="(abc){4}", top_k=5),
        SamplingParams(seed=0, temperature=0, max_tokens=8, logit_bias={9: 50}),
    ]
    expected = LLM(folder, backend="qnn").generate(PROMPTS[:2], params)
    llm = drafting(LLM(folder, backend="qnn", speculate="lookup"), lengths=(2, 1))
    found = llm.generate(PROMPTS[:2], params)
    assert found == expected and sum(completion.accepted for completion in found) > 0
    assert expected[0].text == "abc" * 4 and expected[1].token_ids == [9] * 8


def test_a_context_is_used_is_not_shared_goes_stale_and_is_dropped(tmp_path):
    out = export_sampler(300, tmp_path / "out", target="npu", batch_size=workload.SLOTS, prefill_length=1)
    expected = workload.sample(out, "qnn", steps=6)
    assert CliRunner().invoke(main, ["compile", "--model", str(out)]).exit_code == 0
    assert QNN_CONTEXT in open_backend("qnn", Bundle(out), Setup(workload.SLOTS)).sessions["step"]._model_path
    assert workload.sample(out, "qnn", steps=6) == expected
    assert not [name for name in contents(Bundle(out), {}) if "qnn" in name]

    kept = shutil.copytree(out / QNN_CONTEXT, tmp_path / "kept")
    record = json.loads((kept / "context.json").read_text())
    (out / QNN_CONTEXT / "context.json").write_text(json.dumps(record | {"library": "onnxruntime-qnn 1.0"}))
    with pytest.raises(QsampleError, match=r"was built with onnxruntime-qnn 1\.0"):
        LogitsSampler(out, backend="qnn")
    shutil.copy(kept / "context.json", out / QNN_CONTEXT)
    next((out / QNN_CONTEXT).glob("*.bin")).write_bytes(b"cut short")
    with pytest.raises(QsampleError, match="does not match its checksums"):
        LogitsSampler(out, backend="qnn")

    export_sampler(301, out, target="npu", prefill_length=1)
    assert not (out / QNN_CONTEXT).exists()
    shutil.copytree(kept, out / QNN_CONTEXT)
    with pytest.raises(QsampleError, match=r"built from another graph.*qsample compile"):
        LogitsSampler(out, backend="qnn")
