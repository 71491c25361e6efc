// Read `qsample.json`, and refuse a bundle that this package cannot run.
import { xxhash3 } from "hash-wasm";
import { badFile, unsupported } from "../errors.js";
import { checkValues } from "../requests/parameters.js";
import { FORMAT_VERSION } from "../tables.js";

export const MANIFEST = "qsample.json";
// The keys that the host trusts, and that a runtime would not notice to be wrong.
const FIXED_KEYS = ["vocab_size", "num_valid", "max_context", "max_chunk", "options"];
const OBJECTS = ["options", "graphs", "generation", "files", "signature"];
const GRAPHS = ["portable", "dense", "onnxruntime", "onnxruntime.dense", "webgpu", "webgpu.dense"]; // those that run here

// `place` is where the text came from.
export async function readManifest(text, place) {
  const damaged = (what) => badFile(MANIFEST, `${place} ${what}. Copy the bundle there again, or export it again.`);
  const refusal = (what) => unsupported(MANIFEST, `${place} ${what}`);
  let manifest;
  try {
    manifest = JSON.parse(text);
  } catch {
    throw damaged("is not valid JSON");
  }
  if (!Number.isInteger(manifest?.format_version)) throw damaged("is not the manifest of a qsample bundle");
  if (manifest.format_version > FORMAT_VERSION) {
    throw refusal("is from a newer qsample. Write this package again with that one's qsample sdk js.");
  }
  const missing = OBJECTS.find((key) => !(manifest[key] instanceof Object));
  if (missing) throw damaged(`lacks ${missing}`);

  if (manifest.kind !== "model") throw refusal(`is of the kind ${manifest.kind}, and only a text model runs here`);
  if (manifest.ranks?.length) throw refusal("is of a split model, which only Python runs");
  if (manifest.options.batch_size > 1 || manifest.options.prefill_length) {
    throw refusal("has a static axis. Export without --batch-size and --prefill-length.");
  }
  if (manifest.format_version <= 2 && manifest.options.control_flow === false) {
    throw refusal("has an older sampler, which leaves out the unlikely tokens. Export it again.");
  }
  for (const key of FIXED_KEYS.filter((key) => manifest.key_checksums?.[key])) {
    if ((await checksumOf(manifest[key])) !== manifest.key_checksums[key]) throw damaged(`has ${key} edited`);
  }
  const strange = Object.keys(manifest.files).find((name) => /^[. ]*$|[/\\:]/.test(name));
  if (strange !== undefined) throw damaged(`lists ${JSON.stringify(strange)}, which is not a plain file name`);
  const invalid = invalidKey(manifest);
  if (invalid) throw damaged(`has no valid ${invalid}`);
  const isShort = ({ name, shape }) => name.startsWith("key_cache_") && shape[2] < manifest.max_context;
  if (manifest.signature.state.some(isShort)) throw damaged("has max_context edited");
  try {
    checkValues(manifest.generation.defaults ?? {}, manifest);
  } catch ({ code, message }) {
    const fault = `has generation.defaults that cannot be used: ${message}`;
    throw code === "unsupported" ? refusal(fault) : damaged(fault);
  }
  return manifest;
}

export const checksumOf = (value) => xxhash3(canonical(value));

// The first key that lacks the shape which the package relies on, if there is one.
function invalidKey(manifest) {
  const { files, graphs, graph_details, generation, signature } = manifest;
  const isCount = (value) => Number.isSafeInteger(value) && value >= 0;
  const isListOf = (value, isItem) => Array.isArray(value) && value.every(isItem);
  const isName = (value) => typeof value === "string";
  const isPort = (port) => isName(port?.name) && Array.isArray(port.shape);
  const isSignature = (value) => ["inputs", "state", "outputs"].every((key) => isListOf(value?.[key], isPort));
  const checks = [
    ...["vocab_size", "max_context", "max_chunk"].map((key) => [key, isCount(manifest[key]) && manifest[key] > 0]),
    ["signature", isSignature(signature)],
    ["generation.eos_token_ids", isListOf(generation.eos_token_ids, isCount)],
    ...Object.entries(files).map(([name, file]) => [`files["${name}"]`, isCount(file?.size) && isName(file.xxh3_128)]),
    ...GRAPHS.filter((name) => name in graphs).flatMap((name) => [
      [`graphs.${name}`, isListOf(graphs[name], isName) && graphs[name].length > 0],
      [`graph_details.${name}`, !graph_details || isSignature(graph_details[name]?.signature)],
    ]),
  ];
  return checks.find(([, isValid]) => !isValid)?.[0];
}

// The signature of the graph `name`.
export function signatureOf({ graph_details, signature }, name) {
  if (graph_details) return graph_details[name].signature;
  // qsample 0.2 recorded `model.onnx`'s alone, with no roles. Its other graph differs in taking float32 caches.
  const completed = (port) => {
    if (!port.name.includes("_cache_")) return { ...port, role: "history" };
    return { ...port, role: "cache", dtype: name === "portable" ? port.dtype : "float32" };
  };
  return { ...signature, state: signature.state.map(completed) };
}

// A value as Python writes it for a checksum: keys in order, every number a float, and only ASCII.
function canonical(value) {
  if (Array.isArray(value)) return `[${value.map(canonical).join(", ")}]`;
  if (value instanceof Object) {
    const entries = Object.keys(value).sort();
    return `{${entries.map((key) => `${canonical(key)}: ${canonical(value[key])}`).join(", ")}}`;
  }
  if (Number.isInteger(value)) return `${value}.0`;
  const escaped = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value ?? null).replace(/[^\0-~]/g, escaped);
}
