// Run a graph on onnxruntime-web's WebAssembly back end, in batches, and write one output's bytes.
// Standard input is a line of JSON, {runtime, graph, weights, output, batch, rows, inputs: [{name, dtype, shape, size,
// batched}]}, and then each input's bytes.
import { readFileSync } from "node:fs";
import { basename } from "node:path";

const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array };
const given = readFileSync(0);
let offset = given.indexOf("\n") + 1;
const job = JSON.parse(given.subarray(0, offset));
for (const input of job.inputs) {
  input.data = new ARRAYS[input.dtype](new Uint8Array(given.subarray(offset, (offset += input.size))).buffer);
}

const ort = await import(job.runtime);
ort.env.wasm.numThreads = 1;
const externalData = job.weights.map((path) => ({ path: basename(path), data: readFileSync(path) }));
const options = { executionProviders: ["wasm"], externalData };
const session = await ort.InferenceSession.create(readFileSync(job.graph), options);

for (let start = 0; start < job.rows; start += job.batch) {
  const feeds = {};
  for (const { name, dtype, shape, data, batched } of job.inputs) {
    const width = data.length / shape[0];
    const part = batched ? data.subarray(start * width, (start + job.batch) * width) : data;
    feeds[name] = new ort.Tensor(dtype, part, [part.length / width, ...shape.slice(1)]);
  }
  const { data } = (await session.run(feeds, [job.output]))[job.output];
  process.stdout.write(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
}
