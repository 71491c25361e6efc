"""Trace each kind of checkpoint once a run. Tracing is most of a tiny export, and no weight's value affects it."""

from inspect import getclosurevars

import onnx_ir as ir
import xxhash
from filelock import FileLock
from torch.onnx._internal.exporter._core import TorchTensor


def sharing(trace, folder):
    """Wraps `qsample.exporter.trace.trace`, so that variants of a checkpoint are all lowered from one trace."""
    folder.mkdir(exist_ok=True)

    def shared_trace(owner, function, inputs, outputs, opset):
        weights = dict([*owner.named_parameters("m", remove_duplicate=False), *owner.named_buffers("m", True, False)])
        path = folder / _key(owner, weights, function.__qualname__, inputs, outputs, opset)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                model = trace(owner, function, inputs, outputs, opset)
                ir.save(_with_weights(model.clone(), {name: x.new_empty(0) for name, x in weights.items()}), path)
                return model
        return _with_weights(ir.load(path), weights)

    return shared_trace


def _key(owner, weights, *arguments):
    """Everything that shapes a trace. Hooks mark where a split model's stages begin."""
    config = {name: value for name, value in vars(owner.model.config).items() if name != "_name_or_path"}
    if rules := getattr(owner, "rules", None):  # Whisper's config holds a function, whose address is new each time
        config |= {"get_text_config": None, "rules": (rules.speech, rules.latest_start)}
    modules = [(type(m), len(m._forward_pre_hooks), len(m._forward_hooks)) for m in owner.modules()]
    if look_up := vars(owner.model.get_input_embeddings()).get("forward"):  # a shard's trace has its share of the ids
        config["share"] = getclosurevars(getclosurevars(look_up).nonlocals["wrapper"]).nonlocals["own"]
    shapes = [(name, x.shape, x.dtype) for name, x in weights.items()]
    return (
        xxhash.xxh3_128_hexdigest(
            repr([config, modules, shapes, getattr(owner, "max_context", None), *arguments]).encode()
        )
        + ".onnx"
    )


def _with_weights(model, weights):
    for name, value in model.graph.initializers.items():
        if name in weights:
            value.const_value = TorchTensor(weights[name].detach(), name)
            value.shape = ir.Shape(weights[name].shape)
    return model
