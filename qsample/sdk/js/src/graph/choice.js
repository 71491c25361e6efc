// Open the fastest of a bundle's graphs that a device can load, and hold it to the bundle's self-test.
import { signatureOf } from "../bundle/manifest.js";
import { QsampleError, badFile, reasonOf, unsupported } from "../errors.js";
import { Slot } from "./slot.js";

export const CPU_TARGETS = ["onnxruntime", "portable", "webgpu"]; // the fastest first
const SELF_TEST = "self_test.json";

// Returns `{slot, target}`. `onProgress` is told what fraction of a target's bytes has been read.
export async function openSlot(bundle, device, targets, onProgress) {
  const reasons = [];
  for (const target of targets.filter((name) => name in bundle.manifest.graphs)) {
    const graphs = await readGraphs(bundle, target, device, onProgress);
    let slot;
    try {
      slot = await Slot.open(device, ...graphs);
    } catch (error) {
      reasons.push(`${bundle.manifest.graphs[target][0]}: ${reasonOf(error)}`);
      continue;
    }
    try {
      await runSelfTest(bundle, slot, device);
    } catch (error) {
      await slot.close();
      throw error;
    }
    return { slot, target };
  }
  if (reasons.length) throw unsupported("device", `${device.runtime} cannot load ${reasons.join("; ")}`);
  throw unsupported("device", `the bundle has no graph for ${device.runtime}. Export with --target ${targets[0]}.`);
}

// A target's step, and its dense graph if it has one. A device that maps the weights itself is not given their bytes.
async function readGraphs(bundle, target, device, onProgress) {
  const { manifest } = bundle;
  const names = [target, target === "portable" ? "dense" : `${target}.dense`].filter((name) => name in manifest.graphs);
  const models = names.map((name) => manifest.graphs[name][0]);
  const paths = [...new Set(names.flatMap((name) => manifest.graphs[name]))];
  const total = paths.reduce((sum, path) => sum + (manifest.files[path]?.size ?? 0), 0);
  const files = new Map();
  let done = 0;

  for (const path of paths) {
    const onBytes = (count) => onProgress?.((done + count) / total);
    if (models.includes(path) || !device.mapsWeights) files.set(path, await bundle.bytes(path, onBytes));
    else await bundle.verify(path, (chunk, offset) => onBytes(offset + chunk.length));
    done += manifest.files[path].size;
  }

  return names.map((name) => {
    const [model, ...externalData] = manifest.graphs[name].map((path) => ({ path, data: files.get(path) }));
    return { model: model.data, externalData, signature: signatureOf(manifest, name) };
  });
}

// Bundles from before the self-test have none.
async function runSelfTest(bundle, slot, device) {
  if (!bundle.has(SELF_TEST)) return;
  const { steps, min_matches } = await bundle.json(SELF_TEST);
  if (!Array.isArray(steps) || !(min_matches >= 0)) throw badFile(SELF_TEST, `${SELF_TEST} has no steps to run`);
  const failure = (what) => {
    const advice = "Use another device, or another version of the runtime or its driver.";
    return new QsampleError("self_test_failed", `${device.runtime} ${what}. ${advice}`, "device");
  };
  let matches = 0;
  for (const { inputs, token } of steps) {
    const drawn = await slot.step(inputs).catch((error) => {
      throw failure(`cannot run ${SELF_TEST}: ${reasonOf(error)}`);
    });
    if (drawn.token === token) matches += 1;
  }
  if (matches < min_matches) {
    throw failure(`samples wrongly: it gives ${matches} of the ${steps.length} tokens of ${SELF_TEST}`);
  }
}
