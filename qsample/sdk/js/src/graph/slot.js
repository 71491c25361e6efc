// One slot of a step and its dense graph, with the state kept on one of the devices in ../devices.
import { unsupported } from "../errors.js";

const PENDING = 5; // the status of a row that the step leaves to the dense graph
const ARRAYS = { float32: Float32Array, float16: Uint16Array, int32: Int32Array, bool: Uint8Array };
const RESULTS = ["tokens", "status"];
const LOGPROBS = ["token_logprobs", "top_ids", "top_logprobs"];

// In a port's value, a number fills the tensor, and an array is its one row. `length` is the step's, in tokens.
function shapeOf(port, value = 0, length = 1) {
  const sized = (axis, index) => {
    if (typeof axis === "number") return axis;
    if (axis === "sequence_length") return length;
    return index === 1 && typeof value === "object" ? value.length : 1;
  };
  return port.shape.map(sized);
}

function arrayOf(port, value, shape = shapeOf(port)) {
  const Typed = ARRAYS[port.dtype];
  if (!Typed) throw unsupported("dtype", `${port.name} is ${port.dtype}. Export with --dtype float32.`);
  const array = new Typed(shape.reduce((a, b) => a * b));
  if (typeof value !== "object") return value ? array.fill(value) : array;
  array.fill(port.neutral).set(value);
  return array;
}

export class Slot {
  #device;
  #step;
  #dense;
  #tensors = new Map(); // by name. A captured step reads the same buffers each time it is replayed.

  static async open(device, step, dense) {
    const slot = new Slot();
    slot.#device = device;
    try {
      slot.#step = await device.open(step, { capture: true });
      slot.#dense = dense && (await device.open(dense, { capture: false }));
      for (const port of slot.#step.signature.state) slot.#tensor(port);
    } catch (error) {
      await slot.close();
      throw error;
    }
    return slot;
  }

  // Start a request behind `prefix`, the ids that the cache already holds.
  begin(prefix) {
    for (const port of this.#step.signature.state.filter(({ role }) => role === "history")) {
      const row = arrayOf(port, 0);
      if (port.name === "repetition_state") for (const id of prefix) row[id] = 1;
      if (port.name === "token_state") prefix.forEach((id, position) => (row[position % row.length] = id));
      this.#tensor(port).write(row);
    }
  }

  // After a failure, since NaN in a cache passes through an attention mask.
  clear() {
    for (const port of this.#step.signature.state) this.#tensor(port).write(arrayOf(port, 0));
  }

  // Run one step. An input that `values` lacks is neutral.
  async step(values) {
    const [tensors, temporary] = [new Map(), []];
    try {
      for (const port of this.#step.signature.inputs) {
        const value = values[port.name] ?? port.neutral;
        const shape = shapeOf(port, value, values.input_ids.length);
        const array = arrayOf(port, value, shape);
        const isUsual = String(shape) === String(shapeOf(port));
        if (isUsual) this.#tensor(port).write(array);
        else temporary.push(this.#device.allocate(port.dtype, shape, array));
        tensors.set(port.name, isUsual ? this.#tensor(port) : temporary.at(-1));
      }
      return await this.#draw(tensors, { replay: !temporary.length }, values.logprobs);
    } finally {
      for (const tensor of temporary) tensor.release();
    }
  }

  async close() {
    await this.#step?.close();
    await this.#dense?.close();
    for (const tensor of this.#tensors.values()) tensor.release();
    this.#tensors.clear();
  }

  async #draw(tensors, options, wantsLogprobs) {
    const read = (names) => this.#device.read(names.map((name) => tensors.get(name)));
    await this.#run(this.#step, tensors, options);
    let [[token], [status]] = await read(RESULTS);
    const isDense = status === PENDING;
    if (isDense) {
      // The dense graph reads the same inputs, and the logits and status that the step left on the device.
      tensors.set("step_status", tensors.get("status"));
      await this.#run(this.#dense, tensors, { replay: false });
      [[token], [status]] = await read(RESULTS);
    }
    if (!wantsLogprobs) return { token, status, isDense };
    const [[logprob], topIds, topLogprobs] = await read(LOGPROBS);
    return { token, status, isDense, logprob, topIds, topLogprobs };
  }

  // Takes the graph's inputs from `tensors`, and adds its outputs to them.
  async #run(graph, tensors, options) {
    const { signature } = graph;
    const inputs = new Map(signature.inputs.map(({ name }) => [name, tensors.get(name)]));
    const outputs = new Map();
    const wanted = signature.outputs.filter(({ name }) => RESULTS.includes(name) || LOGPROBS.includes(name));
    for (const port of [...wanted, ...(signature.handover ?? [])]) {
      const name = graph === this.#dense ? `dense ${port.name}` : port.name;
      outputs.set(port.name, this.#tensor({ ...port, name }));
      tensors.set(port.name, outputs.get(port.name));
    }

    const copies = [];
    for (const port of signature.state) {
      const home = this.#tensor(port);
      inputs.set(port.name, home);
      if (!port.output) continue;
      const written = this.#device.updatesInPlace(port) ? home : this.#tensor({ ...port, name: port.output });
      outputs.set(port.output, written);
      if (written !== home) copies.push([home, written]);
    }

    await graph.run(inputs, outputs, options);
    for (const [home, written] of copies) home.copyFrom(written);
  }

  // The port's lasting tensor, in which every dynamic axis is 1.
  #tensor(port) {
    if (!this.#tensors.has(port.name)) {
      this.#tensors.set(port.name, this.#device.allocate(port.dtype, shapeOf(port), arrayOf(port, 0)));
    }
    return this.#tensors.get(port.name);
  }
}
