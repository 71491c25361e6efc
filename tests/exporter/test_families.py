import json
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from qsample import LLM, SamplingParams, export
from tests.checkpoints import FAMILIES, NEWER, NUM_VALID, SIMILAR, loader
from tests.graph import VARIANTS, Graph, operators


def eager_logprobs(folder, ids):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = loader(config).from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor(ids)).logits.double().log_softmax(-1).numpy()


def largest_error(graph, ids, expected, schedule):
    """Feed each row the numbers of tokens in `schedule`, and compare the top log-probabilities at every stop."""
    fed, errors = np.zeros(len(ids), int), []
    for counts in schedule:
        counts = np.resize(counts, len(ids))
        chunk = np.full((len(ids), max(1, counts.max())), 99999)  # padding may be anything
        for row, count in enumerate(counts):
            chunk[row, :count] = ids[row, fed[row] : fed[row] + count]
        out = graph(len(ids), input_ids=chunk, start_position=fed, num_tokens=counts, logprobs=True)
        fed = fed + counts
        for row in np.flatnonzero(counts):
            wanted = expected[row, fed[row] - 1]
            errors.append(out["top_logprobs"][row, 0] - wanted[out["top_ids"][row, 0]])
            errors.append(out["top_logprobs"][row, 0] - np.sort(wanted[: graph.num_valid])[:-21:-1])
    return np.abs(errors).max()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_graph_matches_eager_through_prefill_chunks_and_decode(checkpoint, bundle, family):
    ids = np.random.default_rng(0).integers(4, NUM_VALID, (5, 64))
    expected = eager_logprobs(checkpoint(family), ids)
    schedules = [
        [12, *[1] * 8],
        [1, 7, 7, 1],
        [[7, 1, 3], [0, 7, 2], [1, 1, 0], [5, 2, 7]],  # ragged, with idle rows
        [[62, 2], [1, 60]],  # a padded write at the very end of the context
    ]
    for variant in VARIANTS:
        graph = Graph(bundle(family), variant)
        for batch in (1, 2, 5):
            graph.state = {}
            for schedule in schedules:  # each in the slots that the one before has used
                assert largest_error(graph, ids[:batch], expected, schedule) < 1e-4, (variant, batch, schedule)


@pytest.mark.parametrize("family", FAMILIES)
def test_model_onnx_is_valid_and_standard(bundle, family):
    path = bundle(family) / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    assert [opset.domain for opset in model.opset_import] == [""]
    assert not [node.op_type for node in model.graph.node if node.op_type.startswith("Random")]
    assert b"site-packages" not in path.read_bytes()


def test_mixtral_gathers_no_weights(bundle):
    graph = onnx.load(bundle("mixtral") / "model.onnx").graph
    weights = {tensor.name for tensor in graph.initializer if "experts" in tensor.name}
    assert len(weights) == 4 * 4 * 2
    assert {node.op_type for node in graph.node if weights & set(node.input)} == {"Transpose"}


def generation_error(llm, folder, prompts, count=6):
    """The largest difference from eager of a sampled token's log-probability. Also returns the whole sequences."""
    params = [SamplingParams(seed=seed, max_tokens=count, logprobs=0, ignore_eos=True) for seed in range(len(prompts))]
    errors, sequences = [], []
    for prompt, done in zip(prompts, llm.generate(prompts, params), strict=True):
        sequences.append(prompt + done.token_ids)
        expected = eager_logprobs(folder, sequences[-1:])[0, len(prompt) - 1 :]
        errors += list(expected[range(count), done.token_ids] - done.logprobs)
    return np.abs(errors).max(), sequences


def some_ids(*lengths):
    return [np.random.default_rng(length).integers(4, NUM_VALID, length).tolist() for length in lengths]


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
@pytest.mark.parametrize("family", NEWER)
def test_slots_that_are_used_again_and_prefixes_that_are_shared(checkpoint, bundle, family, backend):
    llm, (start, *others) = LLM(bundle(family), backend=backend, slots=8), some_ids(30, 1, 2, 3, 9, 11, 12, 20, 21, 22)
    prompts = [*others, *(start + other for other in others[:4])]
    error, sequences = generation_error(llm, checkpoint(family), prompts)
    assert error < 1e-4
    assert generation_error(llm, checkpoint(family), [sequences[-1] + [5], sequences[-2][:-3], start])[0] < 1e-4
    alone = LLM(bundle(family), backend=backend, slots=1)
    params = [SamplingParams(seed=seed, max_tokens=6, ignore_eos=True) for seed in range(len(prompts))]
    assert [
        prompt + done.token_ids for prompt, done in zip(prompts, alone.generate(prompts, params), strict=True)
    ] == sequences


@pytest.mark.parametrize("family", NEWER)
def test_each_quantizes(bundle, family):
    """The export's own check compares it with the rounded model."""
    folder = bundle(family, quantize="int8", target="onnxruntime")
    graph = ir.load(folder / "model.onnxruntime.onnx").graph
    unrounded = [node.name for node in graph if node.op_type == "FusedMatMul"]
    assert [name for name in unrounded if not name.partition("/")[0].endswith(("gate", "router"))] == []
    assert operators(folder / "model.onnxruntime.onnx")["MatMulNBits"] >= 7


@pytest.mark.parametrize("kind", SIMILAR)
def test_a_similar_family_matches_eager(checkpoint, bundle, kind):
    llm = LLM(bundle(kind, target="onnxruntime"))
    assert generation_error(llm, checkpoint(kind), some_ids(3, 30))[0] < 1e-4


def test_gpt_oss_is_read_from_mxfp4(checkpoint, tmp_path):
    """Each value is a sign, two bits of exponent and one of fraction, and 32 of them share a power of two."""
    packed, plain = (shutil.copytree(checkpoint("gpt-oss"), tmp_path / name) for name in ("packed", "plain"))
    tensors, generator = load_file(plain / "model.safetensors"), torch.Generator().manual_seed(0)
    stacks = {name: tensors.pop(name) for name in list(tensors) if ".experts." in name and name.endswith("_proj")}
    values, in_blocks = torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]), {}
    for name, stack in stacks.items():
        codes = torch.randint(16, (len(stack), stack.shape[2], stack.shape[1] // 32, 32), generator=generator)
        in_blocks[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
        in_blocks[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
        stacks[name] = (values[codes] / 16).flatten(2).mT.contiguous()
    save_file(tensors | stacks, plain / "model.safetensors", {"format": "pt"})
    save_file(tensors | in_blocks, packed / "model.safetensors", {"format": "pt"})
    config = json.loads((packed / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (packed / "config.json").write_text(json.dumps(config))
    assert generation_error(LLM(export(packed, tmp_path / "out", target="onnxruntime")), plain, some_ids(9))[0] < 1e-4
