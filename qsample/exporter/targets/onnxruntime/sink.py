"""Move work that only subgraphs need into them, so that a step which skips them does not pay for it."""

import onnx_ir as ir


def sink_into_subgraphs(model: ir.Model) -> None:
    graph = model.graph
    outermost: dict[ir.Graph | None, ir.Graph] = {graph: graph}
    for node in graph:
        for sub in (a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH):
            outermost |= dict.fromkeys([sub, *sub.subgraphs()], sub)

    for node in reversed(graph):
        uses = [(position, use) for position, value in enumerate(node.outputs) for use in value.uses()]
        homes = list(dict.fromkeys(outermost[use.node.graph] for _, use in uses))
        if graph in homes or node.op_type in ("If", "Loop") or any(value.is_graph_output() for value in node.outputs):
            continue
        for number, home in enumerate(homes):
            made = [ir.Value(name=f"{v.name}.{number}", type=v.type, shape=v.shape) for v in node.outputs]
            name = f"{node.name}.{number}"
            home.insert_before(home[0], ir.node(node.op_type, node.inputs, node.attributes, outputs=made, name=name))
            for position, (user, index) in uses:
                if outermost[user.graph] is home:
                    user.replace_input_with(index, made[position])
        graph.remove(node, safe=True)
