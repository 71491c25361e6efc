// Just enough of an ONNX file's structure to edit its graph. A field that is not edited keeps its bytes.
import { PbfReader, PbfWriter } from "pbf";

// Field numbers in onnx.proto.
const MODEL = { graph: 7 };
export const GRAPH = { node: 1, input: 11, output: 12, valueInfo: 13 };
export const NODE = { input: 1, output: 2, opType: 4 };
export const VALUE = { name: 1, type: 2 };
export const TYPE = { tensor: 1 };
export const TENSOR = { elementType: 1, shape: 2 };
export const SHAPE = { axis: 1 };
export const AXIS = { size: 1, name: 2 };

const LENGTH_DELIMITED = 2;
const [encoder, decoder] = [new TextEncoder(), new TextDecoder()];

// A message's fields, as `{number, whole, content}`. Only a string, bytes or a message has content.
export function fieldsOf(message) {
  const reader = new PbfReader(message);
  const fields = [];
  while (reader.pos < message.length) {
    const start = reader.pos;
    const tag = reader.readVarint();
    const content = (tag & 7) === LENGTH_DELIMITED ? reader.readBytes() : reader.skip(tag);
    fields.push({ number: tag >> 3, whole: message.subarray(start, reader.pos), content });
  }
  return fields;
}

export function stringsOf(fields, number) {
  return fields.filter((field) => field.number === number).map(({ content }) => decoder.decode(content));
}

// A new field, whose value is an integer, a string, or the list of a message's fields.
export function field(number, value) {
  const writer = new PbfWriter();
  if (typeof value === "number") {
    writer.writeVarintField(number, value);
    return { number, whole: writer.finish() };
  }
  const content = typeof value === "string" ? encoder.encode(value) : joined(value);
  writer.writeTag(number, LENGTH_DELIMITED);
  writer.writeVarint(content.length);
  return { number, whole: joined([{ whole: writer.finish() }, { whole: content }]), content };
}

// The model with the fields that `edit` returns for those of its graph.
export function withGraph(model, edit) {
  const edited = (each) => (each.number === MODEL.graph ? field(MODEL.graph, edit(fieldsOf(each.content))) : each);
  return joined(fieldsOf(model).map(edited));
}

function joined(fields) {
  const bytes = new Uint8Array(fields.reduce((sum, { whole }) => sum + whole.length, 0));
  let offset = 0;
  for (const { whole } of fields) {
    bytes.set(whole, offset);
    offset += whole.length;
  }
  return bytes;
}
