// The package in Node.
import { Bundle } from "./bundle/bundle.js";
import { Folder } from "./bundle/folder.js";
import { openDevice } from "./devices/node.js";
import { CPU_TARGETS, openSlot } from "./graph/choice.js";
import { Model } from "./model.js";
import { checkOptions } from "./options.js";

export { QsampleError } from "./errors.js";

export async function load(path, options) {
  const { threads, onProgress } = checkOptions(path, options, ["cpu"]);
  const folder = new Folder(path);
  const bundle = await Bundle.open(folder);
  const opened = await openSlot(bundle, await openDevice({ folder: folder.path, threads }), CPU_TARGETS, onProgress);
  try {
    return await Model.open(bundle, { ...opened, device: "cpu" });
  } catch (error) {
    await opened.slot.close();
    throw error;
  }
}
