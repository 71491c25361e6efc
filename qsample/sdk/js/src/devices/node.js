// The CPU, through onnxruntime-node. A tensor is a typed array, which a run replaces if it is an output.
import { reasonOf, unsupported } from "../errors.js";
import { LiveCache, TIME_AXIS, WRITTEN, withLiveCaches, writtenName } from "../graph/live_caches.js";
import { withGraph } from "../graph/protobuf.js";
import { withoutTokenCounts } from "../graph/unpadded.js";

const LOG_FATAL = 4; // an error reaches the caller anyway

class Tensor {
  constructor(dtype, shape, data) {
    Object.assign(this, { dtype, shape, data });
  }

  write(data) {
    this.data = data;
  }

  release() {}
}

// `folder` holds the weights. Without `threads`, the runtime takes one for each core.
export async function openDevice({ folder, threads = 0 }) {
  process.env.ORT_DISABLE_TELEMETRY ??= "1";
  const { default: ort } = await import("onnxruntime-node").catch((error) => {
    const advice = "Run: npm install --ignore-scripts onnxruntime-node";
    throw unsupported("device", `cannot load onnxruntime-node: ${reasonOf(error).split("\n")[0]}. ${advice}`);
  });
  const options = {
    intraOpNumThreads: threads,
    logSeverityLevel: LOG_FATAL,
    extra: { session: { model_external_initializers_file_folder_path: folder } },
  };
  return {
    runtime: `onnxruntime-node ${ort.env.versions.node}`,
    mapsWeights: true,
    open: (graph) => open(ort, graph, options),
    allocate: (dtype, shape, array) => new Tensor(dtype, shape, array),
    updatesInPlace: () => true,
    read: async (tensors) => tensors.map(({ data }) => data),
  };
}

async function open(ort, { model, signature }, options) {
  let live;
  const edited = withGraph(model, (graph) => (live = withLiveCaches(withoutTokenCounts(graph), signature.state)).graph);
  const session = await ort.InferenceSession.create(edited, options);
  // These need no clearing, since their attention reads only the positions that the request has written.
  const caches = live.ports.map((port) => new LiveCache(port));
  const integer = (value) => new ort.Tensor("int32", Int32Array.of(value), [1]);

  async function run(inputs, outputs) {
    const feeds = {};
    for (const [name, { dtype, data, shape }] of inputs) feeds[name] = new ort.Tensor(dtype, data, shape);
    const [start, count] = ["start_position", "num_tokens"].map((name) => inputs.get(name)?.data[0]);
    if (caches.length) {
      feeds[WRITTEN.start] = integer(start);
      feeds[WRITTEN.end] = integer(start + count);
      feeds[WRITTEN.axis] = integer(TIME_AXIS);
    }
    for (const cache of caches) {
      cache.fit(start, start + count);
      feeds[cache.name] = new ort.Tensor("float32", cache.data, cache.shape);
    }

    const results = await session.run(feeds, [...outputs.keys(), ...caches.map(({ name }) => writtenName(name))]);
    for (const [name, tensor] of outputs) tensor.write(results[name].data);
    for (const cache of caches) cache.add(results[writtenName(cache.name)].data, start, count);
  }

  const state = signature.state.filter((port) => !live.ports.includes(port));
  return { signature: { ...signature, state }, run, close: () => session.release() };
}
