"""Run a bundle's graph with a bare ONNX Runtime session, from nothing but its manifest."""

import json
from collections import Counter

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from qsample import kernels

VARIANTS = ("portable", "onnxruntime", "native")


def one_thread():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(str(kernels.library()))
    return options


class Graph:
    def __init__(self, bundle, variant="portable"):
        manifest = json.loads((bundle / "qsample.json").read_text())
        own = manifest["graph_details"][variant] if variant not in VARIANTS[:2] else manifest
        self.signature, self.num_valid = own["signature"], manifest["num_valid"]
        self.session = ort.InferenceSession(bundle / manifest["graphs"][variant][0], one_thread())
        self.state = {}
        self.own = {}  # inputs of a model that the sampler was attached to

    def __call__(self, batch=1, positions=1, **given):
        """Inputs left out are neutral, state is carried from call to call, and a number stands for a whole column."""
        sizes = {"batch_size": batch, "sampled_positions": positions}
        feeds = dict(self.own)
        for port in self.signature["inputs"] + self.signature["state"]:
            value = given.pop(port["name"], self.state.get(port["name"], port["neutral"]))
            shape = [axis if isinstance(axis, int) else sizes.get(axis, 1) for axis in port["shape"]]
            value = np.asarray(value, port["dtype"])
            if value.ndim == 1 and shape[1:] == [1]:
                value = value[:, None]
            feeds[port["name"]] = value if value.ndim == len(shape) else np.broadcast_to(value, shape).copy()
        assert not given, f"not inputs: {list(given)}"
        names = [output.name for output in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(None, feeds), strict=True))
        self.state = {port["name"]: outputs[port["output"]] for port in self.signature["state"] if port["output"]}
        return outputs


def seed_bytes(seeds):
    return np.asarray(seeds, "<u8").reshape(-1, 1).view(np.uint8).astype(np.int32)


def operators(path, counts=lambda node: True):
    """How often each operator is in a graph, outside its `If` and `Loop`. A chain's are "native KIND"."""
    nodes = [node for node in ir.load(path).graph if counts(node)]
    kinds = [each.value for node in nodes for name, each in node.attributes.items() if name.endswith(".kind")]
    return Counter([node.op_type for node in nodes] + [f"native {kind}" for kind in kinds])
