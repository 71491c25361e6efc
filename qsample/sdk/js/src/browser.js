// The package in a browser.
import { proxy } from "comlink";
import { Bundle } from "./bundle/bundle.js";
import { Site } from "./bundle/site.js";
import { QsampleError } from "./errors.js";
import { Model } from "./model.js";
import { checkOptions } from "./options.js";
import { WorkerSlot } from "./worker_slot.js";

export { QsampleError };

export async function load(url, options) {
  const { onProgress = () => {}, ...settings } = checkOptions(url, options, ["webgpu", "wasm"]);
  const site = new Site(new URL(url, globalThis.document?.baseURI ?? location.href).href);
  const bundle = await Bundle.open(site);
  const slot = new WorkerSlot();
  try {
    const opened = await slot.open(site.url, bundle.manifest, settings, proxy(onProgress));
    return await Model.open(bundle, { ...opened, slot });
  } catch ({ code = "unsupported", message, field }) {
    slot.close();
    throw new QsampleError(code, message, field);
  }
}
