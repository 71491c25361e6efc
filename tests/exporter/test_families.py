import numpy as np
import onnx
import pytest
import torch
import transformers

from tests.checkpoints import FAMILIES, NUM_VALID
from tests.graph import VARIANTS, Graph


def eager_logprobs(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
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
def test_both_graphs_match_eager_through_prefill_chunks_and_decode(checkpoint, bundle, family):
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
            for schedule in schedules:
                graph.state = {}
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


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llama-dynamic-rope"}))  # the kernel refuses its head size
def test_the_tuned_graph_attends_by_live_length(bundle, family):
    kinds = {node.op_type for node in onnx.load(bundle(family) / "model.onnxruntime.onnx").graph.node}
    assert "GroupQueryAttention" in kinds
    assert not kinds & {"Attention", "TensorScatter"}
    # Gemma 4 rotates before it swaps the axes, and DeepSeek rotates part of a head: both are left unfused.
    assert "Cos" not in kinds or family in ("gemma4", "deepseek3")
