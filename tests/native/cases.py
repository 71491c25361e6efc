"""Graphs of one native node, each with its inputs and with what numpy makes of them in float64."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from scipy.special import erf, expit, softmax

from qsample import kernels

STORAGES = ("float32", "bfloat16", "float16", "float32 of bfloat16", "float32 of float16", "int8", "int4")
STORAGES += ("int8 with zeros", "int4 with zeros", "int8 by bfloat16", "int4 by bfloat16 with zeros")
WITH_ZEROS = [storage for storage in STORAGES if storage.endswith("with zeros")]


@dataclass
class Case:
    """One step. An array in `constants` or `feeds` is the input that the step's attribute of that name points to."""

    settings: dict
    constants: dict
    feeds: dict
    expected: list = field(default_factory=list)
    outputs: tuple = ("out", "key_cache_out", "value_cache_out")

    def model(self, is_closed=False):
        """A closed one has its feeds inside it."""
        names, outputs = [*self.constants, *self.feeds], self.outputs[: len(self.expected)]
        places = {name: index for group in (names, outputs) for index, name in enumerate(group)}
        attributes = {f"0.{name}": value for name, value in (places | self.settings).items() if value is not None}
        node = helper.make_node("Chain", names, [*outputs, "scratch"], domain=kernels.DOMAIN, steps=1, **attributes)
        fixed, fed = (self.constants | self.feeds, {}) if is_closed else (self.constants, self.feeds)
        graph = helper.make_graph(
            [node],
            "case",
            [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), None) for n, x in fed.items()],
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in fixed.items()],
        )
        opsets = [helper.make_opsetid("", 24), helper.make_opsetid(kernels.DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def run(self, threads=1):
        return session(self.model(), threads).run(None, self.feeds)


def session(model, threads=1):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(str(kernels.library()))
    return ort.InferenceSession(model, options)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def matrix(rng, storage, rows, columns, block=32):
    """Its settings, its constants, and its values."""
    if not storage.startswith("int"):
        stored, _, held = storage.partition(" of ")
        types = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
        weight = normal(rng, rows, columns).astype(types[held or stored]).astype(types[stored])
        return {}, {"weight": weight}, weight.astype(float)
    bits = int(storage[3])
    codes = rng.integers(2**bits, size=(rows, columns // block, block), dtype=np.uint8)
    of_scales = ml_dtypes.bfloat16 if "by bfloat16" in storage else np.float16 if block == 32 else np.float32
    scales = (normal(rng, rows, columns // block) / 2**bits).astype(of_scales)
    constants, zeros = {"weight": packed(codes, bits), "scales": scales}, np.full(scales.shape, 2 ** (bits - 1))
    if storage in WITH_ZEROS:
        zeros = rng.integers(2**bits, size=scales.shape, dtype=np.uint8)
        zeros[:2, 0] = 0, 2**bits - 1
        constants["zeros"] = packed(zeros, bits)
    values = (codes - zeros[..., None].astype(float)) * scales[..., None].astype(float)
    return {"bits": bits}, constants, values.reshape(rows, columns)


def packed(codes, bits):
    """As MatMulNBits has them, with each row padded to whole bytes."""
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return codes if bits == 8 else even[..., ::2] | even[..., 1::2] << 4


def in_8_bits(x, block):
    blocks = x.reshape(*x.shape[:-1], -1, block)
    largest = np.abs(blocks).max(-1, keepdims=True)
    return (np.rint(blocks.astype(float) * (np.float32(127) / largest)) * largest / 127).reshape(x.shape)


def linear(storage, tokens, gate=None, rows=70, block=32):
    rng = np.random.default_rng(tokens)
    columns = 3 * block if storage.startswith("int") else 43
    settings, constants, values = matrix(rng, storage, rows, columns, block)
    x, bias = normal(rng, 1, tokens, columns), normal(rng, rows)
    out = (in_8_bits(x, block) if settings else x) @ values.T + bias
    if gate:
        first, second = np.split(out, 2, -1)
        out = ACTIVATIONS[gate](first) * second
    return Case({"kind": "linear", "gate": gate, **settings}, constants | {"bias": bias}, {"x": x}, [out])


def lookup(storage, is_shared=0):
    settings, constants, values = matrix(np.random.default_rng(0), storage, 70, 64)
    ids = np.array([[0, 69, 31], [32, 5, 5]])
    return Case({"kind": "lookup", "shared": is_shared, **settings}, constants, {"ids": ids}, [values[ids]])


def normalized(x, weight, epsilon):
    return x / np.sqrt((x.astype(float) ** 2).mean(-1, keepdims=True) + epsilon) * weight


def norm(width):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 3, width), normal(rng, width)
    return Case({"kind": "norm", "epsilon": 0.25}, {"weight": weight}, {"x": x}, [normalized(x, weight, 0.25)])


def layer_norm(width):
    rng = np.random.default_rng(0)
    x, (weight, bias) = normal(rng, 2, 3, width) + 2, normal(rng, 2, width)
    out = normalized(x - x.astype(float).mean(-1, keepdims=True), weight, 0.25) + bias
    return Case({"kind": "norm", "epsilon": 0.25, "centred": 1}, {"weight": weight, "bias": bias}, {"x": x}, [out])


ACTIVATIONS = {
    "silu": lambda x: x * expit(x),
    "sigmoid": expit,
    "tanh": np.tanh,
    "gelu": lambda x: x * (1 + erf(x / np.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "clamped_silu": lambda x: np.minimum(x, 2) * expit(1.5 * np.minimum(x, 2)),
}


def gate(activation, has_factor=True):
    """Both operands are columns of a wider one."""
    x, factor = 3 * normal(np.random.default_rng(0), 2, 2, 3, 80)
    x[0, 0, 2:5] = -200, 0, 200
    by = factor[..., 5:].clip(-2, 2) + 1 if activation == "clamped_silu" else factor[..., 5:] if has_factor else 1
    settings = {"kind": "gate", "activation": activation, "width": 75, "x_at": 2, "factor_at": 5}
    feeds = {"x": x, "factor": factor} if has_factor else {"x": x}
    out = ACTIVATIONS[activation](x[..., 2:77].astype(float)) * by
    return Case(settings | {"alpha": 1.5, "limit": 2.0}, {}, feeds, [out])


def rotate(pairs, is_interleaved):
    rng, starts = np.random.default_rng(0), np.int32([[0], [7]])
    x, angles = normal(rng, 2, 3, 4, 42), normal(rng, 10, pairs)
    first, second = np.arange(2 * pairs).reshape(-1, 2).T if is_interleaved else np.arange(2 * pairs).reshape(2, -1)
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles[starts + np.arange(3), None].astype(float))
    out = x.astype(float)
    out[..., first], out[..., second] = turned.real, turned.imag
    settings, tables = (
        {"kind": "rotate", "interleaved": int(is_interleaved)},
        {"cos": np.cos(angles), "sin": np.sin(angles)},
    )
    return Case(settings, tables, {"x": x, "start_position": starts}, [out])


def add(width):
    a, b = normal(np.random.default_rng(0), 2, 2, 3, width)
    return Case({"kind": "add"}, {}, {"a": a, "b": b}, [a.astype(float) + b])


def total(width):
    x = normal(np.random.default_rng(0), 2, 3, width)
    return Case({"kind": "sum"}, {}, {"x": x}, [x.astype(float).sum(-1, keepdims=True)])


def log(width):
    x = np.exp(30 * normal(np.random.default_rng(0), 2, 3, width).clip(-2.9, 2.9))
    x[0, 0, :3] = 1e-42, 1, np.inf
    return Case({"kind": "log"}, {}, {"x": x}, [np.log(x.astype(float))])


def softplus(width):
    x = 6 * normal(np.random.default_rng(0), 2, 3, width)
    x[0, 0, :3] = -200, 0, 200
    return Case({"kind": "softplus"}, {}, {"x": x}, [np.logaddexp(0, x.astype(float))])


def attention(
    starts, counts, heads=6, kv_heads=2, size=20, window=0, softcap=0.0, has_norm=False, capacity=304, pairs=None
):
    """Every cache is NaN wherever no token may look."""
    rng, slots, width = np.random.default_rng(size), len(starts), max(counts)
    query, key, value = (normal(rng, slots, width, count, size) for count in (heads, kv_heads, kv_heads))
    keys, values = normal(rng, 2, slots, kv_heads, capacity, size)
    angles, weight = normal(rng, capacity, pairs or size // 2), normal(rng, size)
    for slot, start in enumerate(starts):
        for cache in (keys, values):
            cache[slot, :, start:] = cache[slot, :, : max(0, start + 1 - window) if window else 0] = np.nan

    def prepared(x, position):
        half = angles.shape[1]
        first, second, rest = np.split(normalized(x, weight, 0.5) if has_norm else x, [half, 2 * half], -1)
        cos, sin = np.cos(angles[position]), np.sin(angles[position])
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def as_stored(keys, values):
        grouped = keys.reshape(slots, kv_heads, -1, kernels.GROUP, size).swapaxes(-1, -2)
        return grouped.copy(), np.pad(values, [(0, 0)] * 3 + [(0, -size % kernels.GROUP)])

    feeds = dict(zip(("key_cache", "value_cache"), as_stored(keys, values), strict=True))
    feeds |= {name: x.reshape(slots, width, -1) for name, x in {"query": query, "key": key, "value": value}.items()}
    feeds |= {"start_position": np.int32(starts)[:, None], "num_tokens": np.int32(counts)[:, None]}
    out = np.zeros(query.shape)
    for slot, token in ((slot, token) for slot, count in enumerate(counts) for token in range(count)):
        position = starts[slot] + token
        keys[slot, :, position], values[slot, :, position] = prepared(key[slot, token], position), value[slot, token]
        seen = slice(max(0, position + 1 - window) if window else 0, position + 1)
        own_keys, own_values = (np.repeat(x[slot, :, seen], heads // kv_heads, 0) for x in (keys, values))
        scores = np.einsum("hd,hpd->hp", prepared(query[slot, token], position), own_keys, dtype=float) * 0.3
        scores = np.tanh(scores / softcap) * softcap if softcap else scores
        out[slot, token] = np.einsum("hp,hpd->hd", softmax(scores, -1), own_values)

    settings = {"kind": "attention", "heads": heads, "kv_heads": kv_heads, "size": size, "window": window}
    settings |= {"scale": 0.3, "softcap": softcap, "query_epsilon": 0.5, "key_epsilon": 0.5}
    constants = {"cos": np.cos(angles), "sin": np.sin(angles)}
    constants |= {"query_norm": weight, "key_norm": weight} if has_norm else {}
    return Case(settings, constants, feeds, [out.reshape(slots, width, -1), *as_stored(keys, values)])


def experts(storage, tokens, is_summed):
    rng = np.random.default_rng(tokens)
    each = [matrix(rng, storage, 70, 64) for _ in range(5)]
    constants = {f"{name}.{number}": x for number, (_, own, _) in enumerate(each) for name, x in own.items()}
    chosen = rng.permuted(np.tile(np.arange(5), (tokens, 1)), axis=1)[:, :3].copy()
    feeds = {"x": normal(rng, tokens, *[3] * is_summed, 64), "chosen": chosen}
    x = (in_8_bits(feeds["x"], 32) if each[0][0] else feeds["x"]).reshape(tokens, -1, 64, 1)
    out = (np.stack([values for *_, values in each])[chosen] @ x)[..., 0]
    if is_summed:
        feeds["weights"] = normal(rng, tokens, 3) / 4
        out = (out * feeds["weights"][..., None]).sum(1)
    return Case({"kind": "experts", "experts": 5, **each[0][0]}, constants, feeds, [out])


FUNCTIONS = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide}
FUNCTIONS |= {"maximum": np.maximum, "minimum": np.minimum, "greater": np.greater, "at_least": np.greater_equal}
FUNCTIONS |= {"equal": np.equal, "where": np.where, "root": np.sqrt, "floor": np.floor, "truncate": np.trunc}
FUNCTIONS |= {"magnitude": np.abs, "sign": np.sign}


def mapped(function):
    """The first operand is wider than a strip, the second is one column, and the third is the same in every row."""
    rng = np.random.default_rng(0)
    a, b, c = (3 * normal(rng, 2, 3, 300)).round(1), normal(rng, 2, 3, 1).round(1) + 4, normal(rng, 300)
    a[0, 0, :3] = np.nan, 0, b[0, 0, 0]
    a = np.abs(a) if function == "root" else a
    operands = [a.astype(float), b, c][: getattr(FUNCTIONS[function], "nin", 3)]
    return Case({"kind": "map", "function": function}, {"c": c}, {"a": a, "b": b}, [FUNCTIONS[function](*operands)])


def arrange():
    rng = np.random.default_rng(0)
    a, b, c = normal(rng, 2, 3, 9), normal(rng, 2, 3, 4), normal(rng, 5)
    stretches = np.int32([[0, 2, 1, 5], [1, 3, -1, 4], [2, 1, 0, 3], [0, 0, 4, 3]])
    out = np.concatenate([a[..., 2:7], b[..., ::-1], np.full((2, 3, 3), c[1]), a[..., ::4]], -1)
    return Case({"kind": "arrange"}, {"c": c, "stretches": stretches}, {"a": a, "b": b}, [out])


def router(kind):
    """Each row is three parts of seven columns."""
    rng = np.random.default_rng(0)
    x, updates = normal(rng, 2, 4, 3, 7).round(0 if kind == "top" else 3), normal(rng, 2, 4, 3, 2)  # with ties
    order = np.argsort(-x, kind="stable")[..., :2]
    best, replaced = np.take_along_axis(x, order, -1), x.copy()
    np.put_along_axis(replaced, order, updates, -1)
    out = {
        "softmax": softmax(x.astype(float), -1),
        "top": np.concatenate([best, order], -1),
        "take": best,
        "put": replaced,
    }
    feeds = {"x": x, "indices": order.astype(np.float32), "updates": updates}
    feeds = {name: each.reshape(2, 4, -1) for name, each in feeds.items()}
    return Case({"kind": kind, "parts": 3, "kept": 2}, {}, feeds, [out[kind].reshape(2, 4, -1)])


def angles():
    x, frequencies = (
        np.float32([[[0], [1], [8191]], [[131_071], [4_000_000], [77]]]),
        np.float32([1, 0.73, -0.1, 1e-6, 0]),
    )
    turned = 1.25 * np.exp(1j * (x * frequencies).astype(float))
    out = np.concatenate([turned.real, turned.imag], -1)
    return Case({"kind": "angles", "scale": 1.25}, {"frequencies": frequencies}, {"x": x}, [out])


def look_up_columns(storage):
    settings, constants, values = matrix(np.random.default_rng(0), storage, 70, 64)
    out = np.vstack([values, np.full(64, np.nan)])[[[[0, 69], [70, 5]]]].reshape(1, 2, -1)
    return Case({"kind": "lookup", "parts": 2, **settings}, constants, {"x": np.float32([[[0, 69], [70, 5]]])}, [out])


def of_the_step(kind):
    rng = np.random.default_rng(0)
    feeds = {"input_ids": rng.integers(99, size=(4, 5), dtype=np.int32), "x": normal(rng, 4, 5, 3), **RAGGED}
    feeds |= {"num_drafts": np.int32([[2], [0], [0], [1]]), "mask_index": np.zeros((4, 3), np.int32)}
    picked = feeds["x"][np.arange(4)[:, None], [[2, 3, 4], [0, 0, 0], [0, 0, 0], [1, 2, 2]]]
    columns = {"ids": feeds["input_ids"], "positions": RAGGED["start_position"] + np.arange(5)}
    return Case({"kind": kind}, {}, feeds, [picked if kind == "pick" else columns[kind][..., None]])


RAGGED = {"start_position": np.int32([[0], [9], [0], [4]]), "num_tokens": np.int32([[5], [1], [0], [3]])}


def live_tokens(state):
    """Each slot and token, with the state of a slot that begins cleared."""
    for slot, ((start,), (count,)) in enumerate(zip(*RAGGED.values(), strict=True)):
        if count and not start:
            state[slot] = 0
        yield from ((slot, token) for token in range(count))


def convolve(channels, is_gated):
    rng = np.random.default_rng(0)
    (x, before, after), (*taps, bias) = normal(rng, 3, 4, 5, channels), normal(rng, 4, channels)
    feeds = {"x": x, "state": normal(rng, 4, 2, channels), **RAGGED} | (
        {"before": before, "after": after} if is_gated else {}
    )
    state, out = feeds["state"].astype(float), np.zeros(x.shape)
    for at in live_tokens(state):
        latest = np.vstack([state[at[0]], x[at] * (before[at] if is_gated else 1)])
        state[at[0]], out[at] = latest[1:], ((latest * taps).sum(0) + bias) * (after[at] if is_gated else 1)
    feeds = {name: array.copy() for name, array in feeds.items()}
    return Case({"kind": "convolve"}, {"taps": np.stack(taps), "bias": bias}, feeds, [out, state], ("out", "state_out"))


def recur(has_rate):
    rng = np.random.default_rng(0)
    (query, key), value, (decay, rate) = (
        normal(rng, 2, 4, 5, 2, 7) / 3,
        normal(rng, 4, 5, 6, 32),
        rng.random((2, 4, 5, 6), "f"),
    )
    feeds = {"query": query, "key": key, "value": value, "decay": -decay} | ({"rate": rate} if has_rate else {})
    feeds = {name: x.reshape(4, 5, -1) for name, x in feeds.items()} | {"state": normal(rng, 4, 6, 7, 32), **RAGGED}
    state, out = feeds["state"].astype(float), np.zeros(value.shape)
    for at in live_tokens(state):
        keys, faded = key[at].repeat(3, 0), state[at[0]] * np.exp(-decay[at])[:, None, None]
        added = rate[at][:, None] * (value[at] - np.einsum("hk,hkv->hv", keys, faded)) if has_rate else value[at]
        state[at[0]] = faded + np.einsum("hk,hv->hkv", keys, added)
        out[at] = np.einsum("hk,hkv->hv", query[at].repeat(3, 0), state[at[0]])
    return Case({"kind": "recur"}, {}, feeds, [out.reshape(4, 5, -1), state], ("out", "state_out"))


STEPS = {
    **{
        f"experts, {s}, {n} tokens, {m}": (experts, s, n, m)
        for s in ("float32", "int4", "int4 with zeros")
        for n, m in ((1, 0), (150, 0), (7, 1))
    },
    **{f"map, {function}": (mapped, function) for function in FUNCTIONS},
    **{kind: (router, kind) for kind in ("softmax", "top", "take", "put")},
    **{kind: (of_the_step, kind) for kind in ("ids", "positions", "pick")},
    **{f"lookup by an operand, {storage}": (look_up_columns, storage) for storage in ("bfloat16", "int8")},
    "arrange": (arrange,),
    "angles": (angles,),
    "convolve": (convolve, 300, False),
    "convolve, gated": (convolve, 21, True),
    "recur": (recur, False),
    "recur, by the delta rule": (recur, True),
    **{f"linear, {s}, {n} tokens": (linear, s, n) for s in STORAGES for n in (1, 2, 7, 70)},
    **{f"linear, {s}, {gate}": (linear, s, 5, gate) for s in ("float32", "int4") for gate in ("silu", "gelu_tanh")},
    **{
        f"linear, {s}, blocks of {n}": (linear, s, 5, None, 33, n)
        for s in ("int4", "int8", *WITH_ZEROS[:2])
        for n in (16, 64, 256)
    },
    "linear, int4 with zeros, silu": (linear, "int4 with zeros", 5, "silu"),
    **{f"lookup, {storage}": (lookup, storage) for storage in STORAGES},
    **{f"lookup in a head, {storage}": (lookup, storage, 1) for storage in STORAGES},
    **{f"{step.__name__} of {width}": (step, width) for step in (norm, layer_norm, add) for width in (3, 16, 75)},
    **{f"{step.__name__} of {width}": (step, width) for step in (total, log, softplus) for width in (3, 75)},
    **{f"gate, {activation}": (gate, activation) for activation in ACTIVATIONS},
    "gate, with no factor": (gate, "gelu", False),
    **{f"rotate {n} pairs, interleaved {each}": (rotate, n, each) for n in (3, 21) for each in (False, True)},
    "attention, part of a head rotated": (attention, [130, 3], [2, 5], 4, 2, 32, 0, 0.0, False, 304, 5),
    "attention, decoding": (attention, [0, 15, 127, 128, 303], [1] * 5),
    "attention, one long row": (attention, [290], [1]),
    "attention, ragged and idle": (attention, [0, 120, 7, 250], [37, 20, 0, 3]),
    "attention, window": (attention, [0, 125, 280], [30, 9, 1], 4, 1, 64, 5),
    "attention, window across segments": (attention, [260], [12], 2, 2, 16, 140),
    "attention, softcap and head norms": (attention, [130, 3], [2, 5], 3, 3, 48, 0, 1.5, True),
}


def step(name):
    make, *arguments = STEPS[name]
    return make(*arguments)
