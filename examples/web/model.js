// A bundle on onnxruntime-web: token ids in, token ids out. Nothing here touches the page.
import * as ort from "onnxruntime-web";

const IDLE = 1; // the status of a row that is still inside its prompt
const ARRAYS = { float32: Float32Array, int32: Int32Array, bool: Uint8Array };

ort.env.wasm.proxy = true; // run the graph in a worker, so that the page stays responsive

export async function download(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`cannot load ${url}: HTTP ${response.status}`);
  return response;
}

export async function load(bundle) {
  const manifest = await (await download(`${bundle}/qsample.json`)).json();
  const other = manifest.signature.state.find((port) => !(port.dtype in ARRAYS));
  if (other) throw new Error(`${other.name} is ${other.dtype}: export with --dtype float32`);
  const files = manifest.graphs.portable.map(async (path) => {
    const response = await download(`${bundle}/${path}`);
    return { path, data: new Uint8Array(await response.arrayBuffer()) };
  });
  const [graph, ...externalData] = await Promise.all(files);
  return { manifest, session: await ort.InferenceSession.create(graph.data, { externalData }) };
}

// A tensor for one slot. A number fills it; an array is its one row.
function tensor(port, value = port.neutral) {
  const Typed = ARRAYS[port.dtype];
  if (Array.isArray(value)) return new ort.Tensor(port.dtype, Typed.from(value), [1, value.length]);
  const shape = port.shape.map((axis) => (typeof axis === "number" ? axis : 1));
  return new ort.Tensor(port.dtype, new Typed(shape.reduce((a, b) => a * b)).fill(value), shape);
}

// Yield the ids that follow `prompt`. `seed` is a BigInt; `sampling` holds graph inputs, such as temperature and top_p.
export async function* generate({ manifest, session }, prompt, { seed, max_tokens, ...sampling }) {
  const { signature, max_context, max_chunk, generation } = manifest;
  if (prompt.length < 1 || prompt.length >= max_context) {
    throw new Error(`the prompt must have 1 to ${max_context - 1} tokens, got ${prompt.length}`);
  }
  const eos = generation.eos_token_ids;
  const request = {
    ...generation.defaults,
    ...sampling,
    prompt_length: prompt.length,
    seed: Array.from({ length: 8 }, (_, i) => Number((seed >> BigInt(8 * i)) & 255n)),
    stop_token_ids: eos.length ? eos : -1,
  };

  const ids = [...prompt];
  let outputs = {};
  for (let fed = 0; ids.length < Math.min(prompt.length + max_tokens, max_context); ) {
    const chunk = ids.slice(fed, fed + max_chunk);
    const values = { ...request, input_ids: chunk, num_tokens: chunk.length, start_position: fed, reset: fed === 0 };
    // The worker takes over the buffers that it is given, so each step makes its inputs anew.
    const feeds = {};
    for (const port of signature.inputs) feeds[port.name] = tensor(port, values[port.name]);
    for (const port of signature.state) feeds[port.name] = outputs[port.output] ?? tensor(port);
    outputs = await session.run(feeds);
    fed += chunk.length;

    const [token, status] = [outputs.tokens.data[0], outputs.status.data[0]];
    if (status === IDLE) continue;
    if (token < 0) throw new Error(`no token could be drawn: status ${status}`);
    ids.push(token);
    yield token;
    if (eos.includes(token)) return;
  }
}
