// Read `qsample.json`, and refuse a bundle that this package cannot run.
import { xxhash3 } from "hash-wasm";
import { badFile, unsupported } from "../errors.js";
import { FORMAT_VERSION } from "../tables.js";

export const MANIFEST = "qsample.json";
// The keys that the host trusts, and that a runtime would not notice to be wrong.
const FIXED_KEYS = ["vocab_size", "num_valid", "max_context", "max_chunk", "options"];
const OBJECTS = ["options", "graphs", "generation", "files", "signature"];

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
  if (!Array.isArray(manifest.generation.eos_token_ids)) throw damaged("lacks generation.eos_token_ids");

  if (manifest.kind !== "model") throw refusal(`is of the kind ${manifest.kind}, and only a text model runs here`);
  if (manifest.ranks?.length) throw refusal("is of a split model, which only Python runs");
  if (manifest.options.batch_size > 1 || manifest.options.prefill_length) {
    throw refusal("has a static axis. Export without --batch-size and --prefill-length.");
  }
  if (manifest.format_version <= 2 && manifest.options.control_flow === false) {
    throw refusal("has an older sampler, which leaves out the unlikely tokens. Export it again.");
  }
  for (const key of FIXED_KEYS.filter((key) => manifest.key_checksums?.[key])) {
    if ((await xxhash3(canonical(manifest[key]))) !== manifest.key_checksums[key]) throw damaged(`has ${key} edited`);
  }
  const isShort = ({ name, shape }) => name.startsWith("key_cache_") && shape[2] < manifest.max_context;
  if (manifest.signature.state?.some(isShort)) throw damaged("has max_context edited");
  const strange = Object.keys(manifest.files).find((name) => /^[. ]*$|[/\\:]/.test(name));
  if (strange !== undefined) throw damaged(`lists ${JSON.stringify(strange)}, which is not a plain file name`);
  return manifest;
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
