// The package in a browser.
import { proxy, wrap } from "comlink";
import { Bundle } from "./bundle/bundle.js";
import { Site } from "./bundle/site.js";
import { QsampleError } from "./errors.js";
import { Model } from "./model.js";
import { checkOptions } from "./options.js";

export { QsampleError };

export async function load(url, options) {
  const { onProgress = () => {}, ...settings } = checkOptions(url, options, ["webgpu", "wasm"]);
  const site = new Site(new URL(url, globalThis.document?.baseURI ?? location.href).href);
  const bundle = await Bundle.open(site);
  const worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
  const remote = wrap(worker);
  try {
    const opened = await new Promise((resolve, reject) => {
      const advice = "Check that the server has the scripts that your bundler wrote.";
      worker.onerror = ({ message }) =>
        reject({ message: message ?? `cannot load the package's worker.js. ${advice}` });
      remote.open(site.url, bundle.manifest, settings, proxy(onProgress)).then(resolve, reject);
    });
    const slot = { begin: remote.begin, step: remote.step, clear: remote.clear, close: () => worker.terminate() };
    return await Model.open(bundle, { ...opened, slot });
  } catch ({ code = "unsupported", message, field }) {
    worker.terminate();
    throw new QsampleError(code, message, field);
  }
}
