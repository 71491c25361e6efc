// Lets ONNX Runtime 1.31 load `model.onnxruntime.onnx`, whose attention costs by the live length.
//
// That graph gives GroupQueryAttention a 17th input, new in ONNX Runtime 1.32: how many of each row's tokens are not
// padding. One slot is never padded, so it can do without.
import { GRAPH, NODE, field, fieldsOf, stringsOf } from "./protobuf.js";

export const ATTENTION = "GroupQueryAttention";
const TOKEN_COUNTS = 16;

// Takes and returns a graph's fields.
export function withoutTokenCounts(graph) {
  return graph.map((each) => {
    const node = each.number === GRAPH.node ? fieldsOf(each.content) : [];
    if (stringsOf(node, NODE.opType)[0] !== ATTENTION) return each;
    const counts = node.filter(({ number }) => number === NODE.input)[TOKEN_COUNTS];
    return field(
      GRAPH.node,
      node.filter((part) => part !== counts),
    );
  });
}
