// The arguments of `load`.
import { badArgument } from "./errors.js";
import { checkInteger, refusal } from "./requests/checks.js";

const MAX_THREADS = 1024;

export function checkOptions(bundle, options, devices) {
  const { device = "auto", threads, onProgress, ...others } = options ?? {};
  if (typeof bundle !== "string" && !(bundle instanceof URL)) throw refusal("bundle", "be a string or a URL", bundle);
  for (const name of Object.keys(others)) throw badArgument(name, `unknown option ${name}`);
  if (!["auto", ...devices].includes(device)) throw refusal("device", `be one of auto, ${devices.join(", ")}`, device);
  if (threads !== undefined) checkInteger("threads", threads, { low: 1, high: MAX_THREADS });
  if (!["undefined", "function"].includes(typeof onProgress)) throw refusal("onProgress", "be a function", onProgress);
  return { device, threads, onProgress };
}
