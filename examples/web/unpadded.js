// Lets onnxruntime-web 1.31 load `model.onnxruntime.onnx`, whose attention costs by the live length.
//
// That graph gives GroupQueryAttention a 17th input, new in ONNX Runtime 1.32: how many of each row's tokens are not
// padding. One slot is never padded, so it can do without.
import { PbfReader } from "./node_modules/pbf/index.js";

// Field numbers in onnx.proto.
const MODEL_GRAPH = 7;
const GRAPH_NODE = 1;
const NODE = { input: 1, opType: 4, docString: 6 };

const TOKEN_COUNTS = 16;
const LENGTH_DELIMITED = 2;

// Changes `model` in place. The input's one-byte tag becomes a doc string's, so no other byte has to move.
export function dropTokenCounts(model) {
  const reader = new PbfReader(model);

  function readNode(field, node) {
    if (field === NODE.input) node.inputTags.push(reader.pos - 1);
    if (field === NODE.opType) node.opType = reader.readString();
  }

  function readGraph(field) {
    if (field !== GRAPH_NODE) return;
    const { opType, inputTags } = reader.readMessage(readNode, { inputTags: [] });
    if (opType === "GroupQueryAttention" && inputTags.length === TOKEN_COUNTS + 1) {
      model[inputTags[TOKEN_COUNTS]] = (NODE.docString << 3) | LENGTH_DELIMITED;
    }
  }

  reader.readFields((field) => field === MODEL_GRAPH && reader.readMessage(readGraph));
  return model;
}
