// Chooses a device and holds the slot, away from the page's thread so that the page stays responsive.
import { expose, proxy } from "./node_modules/comlink/dist/esm/comlink.min.mjs";
import { downloadGraphs } from "./bundle.js";
import { Slot } from "./slot.js";

const CPU_TARGETS = ["onnxruntime", "portable", "webgpu"]; // the fastest first

async function whyNotWebGpu({ graphs, options }) {
  if (!graphs.webgpu) return "the bundle was not exported with --target webgpu";
  const adapter = await navigator.gpu?.requestAdapter();
  if (!adapter) return "this browser offers no GPU";
  if (options.dtype === "float16" && !adapter.features.has("shader-f16")) return "this GPU has no float16";
}

async function openSlot(url, manifest, onProgress) {
  async function open(module, target) {
    const { device } = await import(module);
    let percent;
    const graphs = await downloadGraphs(url, manifest, target, (fraction) => {
      if (percent !== Math.floor(100 * fraction)) onProgress((percent = Math.floor(100 * fraction)));
    });
    return { slot: proxy(await Slot.open(device, ...graphs)), device: device.name };
  }

  let whyNot = await whyNotWebGpu(manifest);
  try {
    if (!whyNot) return proxy(await open("./webgpu.js", "webgpu"));
  } catch (error) {
    whyNot = error.message;
  }
  const target = CPU_TARGETS.find((name) => name in manifest.graphs);
  if (!target) throw new Error("the bundle has no graph for a browser: export with --target webgpu");
  return proxy({ ...(await open("./wasm.js", target)), whyNotWebGpu: whyNot });
}

expose(openSlot);
