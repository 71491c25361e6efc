// Chooses a device and holds the slot, away from the page's thread so that the page stays responsive.
import { expose } from "comlink";
import { Bundle } from "./bundle/bundle.js";
import { Site } from "./bundle/site.js";
import { reasonOf, unsupported } from "./errors.js";
import { CPU_TARGETS, openSlot } from "./graph/choice.js";

// Each is a script of its own, so that a page downloads only the runtime that it uses.
const DEVICES = {
  webgpu: { load: () => import("./devices/webgpu.js"), targets: ["webgpu"] },
  wasm: { load: () => import("./devices/wasm.js"), targets: CPU_TARGETS },
};

let opened; // the slot

async function checkWebGpu({ graphs, options }) {
  if (!graphs.webgpu) throw unsupported("device", "the bundle was not exported with --target webgpu");
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter) throw unsupported("device", "this browser offers no GPU");
  if (options.dtype === "float16" && !adapter.features.has("shader-f16")) {
    throw unsupported("device", "this GPU has no float16");
  }
}

async function openOn(name, bundle, threads, onProgress) {
  if (name === "webgpu") await checkWebGpu(bundle.manifest);
  const { openDevice } = await DEVICES[name].load();
  let percent;
  const report = (fraction) => {
    if (percent !== Math.floor(100 * fraction)) onProgress(fraction);
    percent = Math.floor(100 * fraction);
  };
  const { slot, target } = await openSlot(bundle, await openDevice({ threads }), DEVICES[name].targets, report);
  opened = slot;
  return { device: name, target };
}

async function openFastest(bundle, { device, threads }, onProgress) {
  if (device !== "auto") return openOn(device, bundle, threads, onProgress);
  try {
    return await openOn("webgpu", bundle, threads, onProgress);
  } catch (error) {
    if (error.code !== "unsupported") throw error;
    return { ...(await openOn("wasm", bundle, threads, onProgress)), why_not_webgpu: error.message };
  }
}

expose({
  async open(url, manifest, options, onProgress) {
    try {
      return await openFastest(new Bundle(new Site(url), manifest), options, onProgress);
    } catch (error) {
      throw { code: error.code, message: reasonOf(error), field: error.field }; // an Error would lose its fields
    }
  },
  begin: (prefix) => opened.begin(prefix),
  step: (values) => opened.step(values),
  clear: () => opened.clear(),
});
