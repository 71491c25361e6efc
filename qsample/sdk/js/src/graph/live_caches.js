// Keeps onnxruntime-node from copying the whole cache at every step.
//
// That runtime reads an input where it lies, but gives each output a new buffer, so a cache cannot be updated in
// place. The graph is therefore edited as it loads: it takes a cache of any length, and returns only the positions
// that the step wrote. The host keeps each cache little longer than the tokens in it, and adds those positions.
import { AXIS, GRAPH, NODE, SHAPE, TENSOR, TYPE, VALUE, field, fieldsOf, stringsOf } from "./protobuf.js";
import { ATTENTION } from "./unpadded.js";

// The inputs that the edit adds, as int32 of shape [1]: the written positions, and the axis that counts them.
export const WRITTEN = { start: "host/start", end: "host/end", axis: "host/axis" };
export const TIME_AXIS = 2;
const [FLOAT, INT32] = [1, 6];
const GROWTH = 32; // positions. Attention clears as many as a cache has room for, so the room is kept small

// Takes a graph's fields and its state. Returns the new fields, and the ports of the caches that they now treat so.
export function withLiveCaches(graph, state) {
  const nodes = graph.filter(({ number }) => number === GRAPH.node).map(({ content }) => fieldsOf(content));
  const read = nodes.flatMap((node) => stringsOf(node, NODE.input));
  const readers = (name) => read.filter((each) => each === name).length;
  // Any other reader, such as a layer that shares this one's cache, counts on the cache's full length.
  const isOwn = (port) => port && !port.ring && readers(port.name) === 1 && readers(port.output) === 0;
  const ports = nodes
    .filter((node) => stringsOf(node, NODE.opType)[0] === ATTENTION)
    .map((node) => stringsOf(node, NODE.output).slice(1, 3)) // the keys and the values
    .map((outputs) => outputs.map((name) => state.find((port) => port.output === name && port.dtype === "float32")))
    .filter((pair) => pair.every(isOwn))
    .flat();
  if (!ports.length) return { graph, ports };

  const names = new Set(ports.flatMap(({ name, output }) => [name, output]));
  const declaresCache = ({ number, content }) =>
    [GRAPH.input, GRAPH.output, GRAPH.valueInfo].includes(number) &&
    names.has(stringsOf(fieldsOf(content), VALUE.name)[0]);
  const added = ports.flatMap(({ name, output, shape }) => [
    // Without these shapes, the runtime takes the cache for as long as the step, and reuses too small a buffer.
    declaration(GRAPH.input, name, FLOAT, shape.with(TIME_AXIS, "host/room")),
    declaration(GRAPH.valueInfo, output, FLOAT, shape.with(TIME_AXIS, "host/room")),
    declaration(GRAPH.output, writtenName(name), FLOAT, shape.with(TIME_AXIS, "host/count")),
    field(GRAPH.node, [
      ...[output, WRITTEN.start, WRITTEN.end, WRITTEN.axis].map((input) => field(NODE.input, input)),
      field(NODE.output, writtenName(name)),
      field(NODE.opType, "Slice"),
    ]),
  ]);
  const bounds = Object.values(WRITTEN).map((name) => declaration(GRAPH.input, name, INT32, [1]));
  return { graph: [...graph.filter((each) => !declaresCache(each)), ...bounds, ...added], ports };
}

export const writtenName = (cache) => `host/${cache}`;

function declaration(side, name, type, shape) {
  const axis = (size) => field(SHAPE.axis, [field(typeof size === "number" ? AXIS.size : AXIS.name, size)]);
  const tensor = [field(TENSOR.elementType, type), field(TENSOR.shape, shape.map(axis))];
  return field(side, [field(VALUE.name, name), field(VALUE.type, [field(TYPE.tensor, tensor)])]);
}

// One layer's keys or values, of shape [1, heads, room, head size].
export class LiveCache {
  data = new Float32Array(0);

  constructor({ name, shape: [, heads, , size] }) {
    this.name = name;
    this.shape = [1, heads, 0, size];
  }

  // Keep the first `start` positions, and have room for `end`.
  fit(start, end) {
    const [, heads, oldRoom, size] = this.shape;
    const room = Math.ceil(end / GROWTH) * GROWTH;
    if (room === oldRoom) return;
    const old = this.data;
    this.data = new Float32Array(heads * room * size);
    this.shape = [1, heads, room, size];
    this.#copy(old, oldRoom, start, 0);
  }

  // `written` is of shape [1, heads, count, head size].
  add(written, start, count) {
    this.#copy(written, count, count, start);
  }

  #copy(source, sourceRoom, count, start) {
    const [, heads, room, size] = this.shape;
    for (let head = 0; head < heads; head++) {
      const from = head * sourceRoom * size;
      this.data.set(source.subarray(from, from + count * size), (head * room + start) * size);
    }
  }
}
