// One slot of a step and its dense graph, with the state kept on a device: that of wasm.js or of webgpu.js.

const PENDING = 5; // the status of a row that the step leaves to the dense graph
const ARRAYS = { float32: Float32Array, float16: Uint16Array, int32: Int32Array, bool: Uint8Array };

// In a port's value, a number fills the tensor, and an array is its one row.
function shapeOf(port, value) {
  if (Array.isArray(value)) return [1, value.length];
  return port.shape.map((axis) => (typeof axis === "number" ? axis : 1));
}

function arrayOf(port, value) {
  const Typed = ARRAYS[port.dtype];
  if (!Typed) throw new Error(`${port.name} is ${port.dtype}, which a browser lacks: export with --dtype float32`);
  if (Array.isArray(value)) return Typed.from(value);
  return new Typed(shapeOf(port).reduce((a, b) => a * b)).fill(value);
}

export class Slot {
  #device;
  #step;
  #dense;
  #tensors = new Map(); // by name and shape. A captured step reads the same buffers each time it is replayed.

  static async open(device, step, dense) {
    const slot = new Slot();
    const load = async (graph, options) => ({ ...graph.signature, run: await device.open(graph, options) });
    slot.#device = device;
    slot.#step = await load(step, { capture: true });
    slot.#dense = dense && (await load(dense, { capture: false }));
    for (const port of slot.#step.state) slot.#tensor(port);
    return slot;
  }

  // Start a request behind `prefix`, the ids that the cache already holds.
  begin(prefix) {
    for (const port of this.#step.state.filter(({ name }) => name.endsWith("_state"))) {
      const row = arrayOf(port, 0);
      if (port.name === "repetition_state") for (const id of prefix) row[id] = 1;
      this.#tensor(port).write(row);
    }
  }

  // After a failure, since NaN in a cache passes through an attention mask.
  clear() {
    for (const port of this.#step.state) this.#tensor(port).write(arrayOf(port, 0));
  }

  // Run one step. An input that `values` lacks is neutral.
  async step(values) {
    const tensors = new Map();
    for (const port of this.#step.inputs) {
      const value = values[port.name] ?? port.neutral;
      tensors.set(port.name, this.#tensor(port, value));
      tensors.get(port.name).write(arrayOf(port, value));
    }
    const result = await this.#run(this.#step, tensors, { replay: values.input_ids.length === 1 });
    if (result.status !== PENDING) return result;

    // The dense graph reads the same inputs, and the logits and status that the step left on the device.
    tensors.set("step_status", tensors.get("status"));
    return { ...(await this.#run(this.#dense, tensors, { replay: false })), isDense: true };
  }

  // Takes the graph's inputs from `tensors`, and adds its outputs to them.
  async #run(graph, tensors, options) {
    const inputs = new Map(graph.inputs.map(({ name }) => [name, tensors.get(name)]));
    const outputs = new Map();
    const wanted = graph.outputs.filter(({ name }) => name === "tokens" || name === "status");
    for (const port of [...wanted, ...(graph.handover ?? [])]) {
      const name = graph === this.#dense ? `dense ${port.name}` : port.name;
      outputs.set(port.name, this.#tensor({ ...port, name }));
      tensors.set(port.name, outputs.get(port.name));
    }

    const copies = [];
    for (const port of graph.state) {
      const home = this.#tensor(port);
      inputs.set(port.name, home);
      if (!port.output) continue;
      const written = this.#device.updatesInPlace(port) ? home : this.#tensor({ ...port, name: port.output });
      outputs.set(port.output, written);
      if (written !== home) copies.push([home, written]);
    }

    await graph.run(inputs, outputs, options);
    for (const [home, written] of copies) home.copyFrom(written);
    const [token, status] = await this.#device.readFirst([outputs.get("tokens"), outputs.get("status")]);
    return { token, status };
  }

  #tensor(port, value = 0) {
    const shape = shapeOf(port, value);
    const key = `${port.name} ${shape}`;
    if (!this.#tensors.has(key)) this.#tensors.set(key, this.#device.allocate(port.dtype, shape, arrayOf(port, value)));
    return this.#tensors.get(key);
  }
}
