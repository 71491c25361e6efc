"""Name each node after the module that it came from, so that a profile or a vendor's error can be read."""

import ast

import onnx_ir as ir

from qsample.exporter.editing import MODULE, inputs

_SCOPES = "pkg.torch.onnx.name_scopes"  # the modules around a traced call, outermost first, and then the call


def mark_modules(model: ir.Model, root: str) -> None:
    """Note each node's module, by its path below `root`, under which the model was traced."""
    for node in model.graph:
        *modules, _call = ast.literal_eval(node.metadata_props.get(_SCOPES, "['']"))
        inside = [path.removeprefix(root) for path in modules if path.startswith(root)]
        node.metadata_props[MODULE] = inside[-1] if inside else "step"


def name_nodes(model: ir.Model) -> None:
    """A node that a pass made with no place of its own belongs where its first input was made."""
    for index, node in enumerate(model.graph):
        if MODULE not in node.metadata_props:
            producers = filter(None, (value.producer() for value in inputs(node)))
            node.metadata_props[MODULE] = next((each.metadata_props[MODULE] for each in producers), "step")
        node.name = f"{node.metadata_props[MODULE]}/{node.op_type}_{index}"
    for node in model.graph:
        node.metadata_props.clear()
