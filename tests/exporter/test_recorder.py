import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from torch.nn.functional import pad

from qsample.exporter.recorder import LoweringError, record
from qsample.nn import Sampler
from qsample.nn.primitives import anywhere, branch, while_any
from qsample.nn.split import StepSampler
from qsample.signature import Port, Signature
from tests.graph import one_thread, seed_bytes

VOCAB = 700


def mixed_inputs(sampler, batch):
    rng = np.random.default_rng(batch)
    feeds = {
        port.name: np.full([batch, *(2 if isinstance(a, str) else a for a in port.shape[1:])], port.neutral, port.dtype)
        for port in sampler.signature.graph_inputs
    }
    feeds["logits"][:] = rng.normal(size=(batch, 1, VOCAB)) * 2
    feeds["input_ids"][:] = feeds["logits"].argmax(-1)
    feeds["seed"][:] = seed_bytes(range(batch))
    choices = {"num_tokens": [1, 2], "top_k": [0, 0, 1, 40, 300], "top_p": [1, 0.8], "repetition_penalty": [1, 1.4]}
    for name, values in (choices | {"logprobs": [0, 1]}).items():
        feeds[name][:, 0] = rng.choice(values, batch)
    return feeds


def test_the_recorder_torchs_own_exporter_and_eager_torch_agree():
    sampler = StepSampler(VOCAB).eval()
    names = [port.name for port in sampler.signature.graph_inputs]
    example = {name: torch.from_numpy(array) for name, array in mixed_inputs(sampler, 80).items()}
    theirs = torch.onnx.export(
        sampler, kwargs={"inputs": example}, input_names=names, opset_version=18, optimize=False, verbose=False
    )
    ours = ir.to_proto(record(sampler, {}, opset=18, lanes=5))
    onnx.checker.check_model(ours, full_check=True)

    feeds, expected = mixed_inputs(sampler, 80), sampler(example)
    for proto in (ours, theirs.model_proto):
        results = ort.InferenceSession(proto.SerializeToString()).run(None, feeds)
        for result, wanted in zip(results, expected.values(), strict=True):
            np.testing.assert_allclose(result, wanted, atol=1e-5, rtol=0)


def test_a_python_branch_on_a_tensor_is_refused():
    class Branching(Sampler):
        def forward(self, inputs, lanes):
            return super().forward(inputs, lanes) if inputs["temperature"].sum() > 0 else {}

    with pytest.raises(LoweringError, match="frozen"):
        record(Branching(4), {}, opset=24, lanes=1)


def test_nodes_and_values_are_named_after_the_function_that_made_them():
    nodes = list(record(Sampler(VOCAB), {}, opset=24, lanes=1).graph.all_nodes())
    scopes = {node.name.rpartition("_")[0] for node in nodes}
    assert {"sampler/filters.cut/TopK", "sampler/shortlist.top/TopK", "sampler/dense.sample/Loop"} <= scopes
    assert len({node.name for node in nodes}) == len(nodes)
    inner = [(node, value) for node in nodes for value in node.outputs if not value.is_graph_output()]
    assert all(value.name.startswith(node.name) for node, value in inner)


def operands(batch, length):
    """x: floats [B, 7]. n: integers of both signs [B, 7]. y: floats [B, T]."""
    generator = torch.Generator().manual_seed(batch)
    return {
        "x": torch.randn(batch, 7, generator=generator) * 3,
        "n": torch.randint(-7, 7, (batch, 7), generator=generator, dtype=torch.int32),
        "y": torch.randn(batch, length, generator=generator),
    }


class Expression(torch.nn.Module):
    def __init__(self, function, dtype="float32", rank=2):
        super().__init__()
        self.function = function
        inputs = (Port("x", "float32", ("B", 7)), Port("n", "int32", ("B", 7)), Port("y", "float32", ("B", "T")))
        self.signature = Signature(inputs, (), (Port("result", dtype, tuple(f"axis{i}" for i in range(rank))),))

    def forward(self, inputs, lanes):
        return {"result": self.function(**inputs)}


def recorded(source):
    names = {"torch": torch, "pad": pad, "anywhere": anywhere, "branch": branch, "while_any": while_any}
    function = eval(f"lambda x, n, y: {source}", names)
    eager = function(**operands(4, 6))
    module = Expression(function, str(eager.dtype).removeprefix("torch."), eager.ndim)
    return function, lambda: record(module, {}, opset=18, lanes=1)


EXACT = """
x[:, ::2]
x[:, 1:6:3]
y[:, ::2]
x[:0]
x[:, :0]
x[:, -3:-1]
x[-1]
x[None, ..., 2, None]
y[:, 1:]
torch.zeros_like(x[:2])
torch.zeros_like(y[:, -2:], dtype=torch.int32)
x[:, 0][n[:, 0] * 0 - 1]
x[n * 0, n]
pad(x, (2, 0))
pad(x, (1, 2, 3, 0), value=-1.5)
torch.div(n, 3, rounding_mode="trunc")
n / 2
n % 3
n % -3
2 - x
torch.arange(7) - x
torch.arange(7) < x
n + 0.5
n < 0.5
n == x
n >= x
n.long() * 2**32 != n
(x > 0) == n
(x > 0) * x
n.clamp(min=0.5)
x.clamp(max=n)
x.clamp(2, 1)
torch.where(x > 0, n, 0.5)
torch.cat([n, x], 1)
torch.cat([x, x])
x.split(3, 1)[2]
x.split([2, 5], dim=-1)[1]
x.sum(1, dtype=torch.int32)
x.sum((0, 1), keepdim=True)
x.sum()
(x > 0).sum(1)
(n * 2**28).sum(1)
(n * 2**28).cumsum(1)
(x > 0).cumsum(-1)
x.amax((0, 1))
x.argmax(0)
x.topk(2, largest=False).values
x.topk(1, 0).indices
x.topk(3, -1, False).indices
x.gather(1, n.clamp(min=0).long())
x.scatter(1, n[:, :1].clamp(min=0).long(), x[:, 1:2])
y.view_as(y[0][:, None] + y[:, 0])
(y[:, :, None] + y[:, None]).flatten(0, 1)
x[:, :6].unflatten(1, (2, 3))
torch.full_like(n, 2.5)
branch(anywhere(x > 5), lambda: (x + 1,), lambda: (x,))[0]
while_any(x[:, 0] < 9, (x,), lambda _, x: (x[:, 0] + 4 < 9, x + 4))[0]
"""

REFUSED = {
    "n // 2": "__floordiv__",
    "torch.arange(7) // (n * n + 1)": "floor",
    "torch.div(n, 2, rounding_mode='floor')": "floor",
    "torch.div(x, 2, rounding_mode='trunc')": "trunc",
    "torch.add(x, x, alpha=2)": "alpha",
    "x.sub(x, alpha=2)": "alpha",
    "torch.exp(x, out=torch.empty(0))": "out",
    "torch.fmod(n, 3)": "fmod",
    "x % 2": "integers only",
    "n & 3": "booleans",
    "~n": "booleans",
    "(x > 0) + (n > 0)": "booleans",
    "(x > 0) < (n > 0)": "booleans",
    "(x > 0).amax(1)": "boolean",
    "x.__iadd__(1)": "__iadd__",
    "x.add_(1)": "add_",
    "x**2": "__pow__",
    "torch.sin(x)": "sin",
    "x.softmax(1)": "softmax",
    "x.T": "Tensor.T",
    "x * len(x)": "__len__",
    "x * x.sum().item()": "item",
    "sum(x)": "__iter__",
    "x.argmax()": "dim",
    "x.sum(axis=1)": "axis",
    "x.cumsum(1, dtype=torch.int32)": "dtype",
    "x.topk(2, 0).values": "dynamic axes",
    "x.split(2)[0]": "dynamic",
    "pad(x, (1, 1), mode='reflect')": "reflect",
    "pad(x, (0, -1))": "negative",
    "x[x > 0]": "integer tensors",
    "x[:, n[0]]": "integer tensors",
    "x[[0, 0]]": "an index must be",
    "x[True]": "an index must be",
    "x[:, : n[0, 0]]": "__index__",
    "x[::2]": "dynamic axis",
    "x[:, : y.shape[1]]": "dynamic axis",
    "y[:, 5:]": "dynamic axis",
    "x.scatter(1, n[:, :1].clamp(min=0).long(), 1.0)": "src",
    "x.scatter(1, n[:, :1].clamp(min=0).long(), x)": "src",
    "x.scatter(1, n.clamp(min=0).long(), 1.0, reduce='add')": "reduce",
    "(x[:, :, None, None] + y[:, None, None]).flatten(0, 2)": "first two axes",
    "branch(anywhere(x > 0), lambda: (x,), lambda: (x[:, :1],))[0]": "both sides",
    "while_any(x > 0, (n,), lambda flags, n: (flags & ~flags, n / 2))[0]": "loop's state",
}


@pytest.mark.parametrize("source", EXACT.strip().splitlines())
def test_an_expression_gives_the_values_of_eager_torch(source):
    function, record_it = recorded(source)
    proto = ir.to_proto(record_it())
    onnx.checker.check_model(proto, full_check=True)
    session = ort.InferenceSession(proto.SerializeToString(), one_thread())
    for given in (operands(1, 1), operands(3, 3), operands(5, 9)):
        (result,) = session.run(None, {name: tensor.numpy() for name, tensor in given.items()})
        torch.testing.assert_close(torch.from_numpy(result), function(**given))


@pytest.mark.parametrize("source", REFUSED)
def test_an_expression_without_an_exact_lowering_is_refused(source):
    _, record_it = recorded(source)
    with pytest.raises(LoweringError, match=REFUSED[source]):
        record_it()


def test_an_output_must_be_what_the_signature_declares():
    with pytest.raises(LoweringError, match=r"result is torch\.int32 .* declared float32"):
        record(Expression(lambda x, n, y: n), {}, opset=18, lanes=1)
