// A bundle's files, over HTTP.

export async function download(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`cannot load ${url}: HTTP ${response.status}`);
  return response;
}

// A target's step, and its dense graph if it has one. `onProgress` is told what fraction of their bytes has arrived.
export async function downloadGraphs(url, manifest, target, onProgress) {
  const names = [target, `${target}.dense`].filter((name) => name in manifest.graphs);
  const paths = [...new Set(names.flatMap((name) => manifest.graphs[name]))];
  const total = paths.reduce((sum, path) => sum + manifest.files[path].size, 0);
  const files = new Map();
  let arrived = 0;

  for (const path of paths) {
    const data = new Uint8Array(manifest.files[path].size);
    let length = 0;
    const write = (chunk) => {
      if (length + chunk.length <= data.length) data.set(chunk, length);
      length += chunk.length;
      arrived += chunk.length;
      onProgress(arrived / total);
    };
    await (await download(`${url}/${path}`)).body.pipeTo(new WritableStream({ write }));
    if (length !== data.length) throw new Error(`${path} has ${length} bytes, and the manifest says ${data.length}`);
    files.set(path, data);
  }

  return names.map((name) => {
    const [model, ...externalData] = manifest.graphs[name].map((path) => ({ path, data: files.get(path) }));
    return { model: model.data, externalData, signature: signatureOf(manifest, name) };
  });
}

function signatureOf({ graph_details, signature }, name) {
  if (graph_details) return graph_details[name].signature;
  if (name === "portable") return signature;
  // qsample 0.2 recorded `model.onnx`'s alone. Its other graph differs in taking float32 caches.
  const widen = (port) => (port.dtype.endsWith("float16") ? { ...port, dtype: "float32" } : port);
  return { ...signature, state: signature.state.map(widen) };
}
