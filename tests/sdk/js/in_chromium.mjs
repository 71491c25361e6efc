// One headless Chromium with a software GPU, and one page at a time. The argument is Chromium's path.
import { chromium } from "playwright-core";

const browser = await chromium.launch({
  executablePath: process.argv[3],
  args: [
    "--enable-unsafe-webgpu",
    "--use-webgpu-adapter=swiftshader",
    "--js-flags=--liftoff-only", // to optimise WebAssembly would take longer than a test's few tokens do
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
  ],
});
let page;

// This runs in the page. It lets a test hold a reply after any step, however fast the model is.
function gateSteps() {
  const post = Worker.prototype.postMessage;
  let [stepsLeft, held] = [Infinity, undefined];
  Worker.prototype.postMessage = function (message, ...others) {
    const send = () => post.call(this, message, ...others);
    if (message.path?.[0] === "step" && stepsLeft-- <= 0) held = send;
    else send();
  };
  window.isHeld = () => held !== undefined;
  window.allowSteps = (count) => {
    const send = held;
    [stepsLeft, held] = [count, undefined];
    send?.();
  };
}

// This runs in the worker. ONNX Runtime makes a bind group for each kernel that it dispatches, but a replay of a
// captured step dispatches with the ones that it kept.
function countGpuCalls() {
  if (self.gpuCalls) return self.gpuCalls;
  self.gpuCalls = { dispatchWorkgroups: 0, createBindGroup: 0 };
  for (const [owner, name] of [
    [GPUComputePassEncoder, "dispatchWorkgroups"],
    [GPUDevice, "createBindGroup"],
  ]) {
    const call = owner.prototype[name];
    owner.prototype[name] = function (...given) {
      self.gpuCalls[name] += 1;
      return call.apply(this, given);
    };
  }
}

// A new page has a cache and a storage of its own.
export async function newPage() {
  await page?.close();
  page = await browser.newPage({ viewport: { width: 1120, height: 720 } });
  page.setDefaultTimeout(120_000);
  page.on("pageerror", (error) => console.error(error));
  await page.addInitScript(gateSteps);
}

// Call one of Playwright's methods of the page, such as "click" or "keyboard.press".
export async function onPage(path, ...values) {
  const [method, part] = path.split(".").reverse();
  const result = await (part ? page[part] : page)[method](...values);
  return method === "evaluate" ? result : undefined;
}

export function shown() {
  return page.evaluate(() => {
    const text = (selector) => document.querySelector(selector)?.textContent ?? "";
    const part = (name) => text(`article:last-child .${name}`);
    return {
      ...Object.fromEntries(["error", "status", "device", "fallback", "send"].map((id) => [id, text(`#${id}`)])),
      ...Object.fromEntries(["message", "text", "ending", "seed"].map((name) => [name, part(name)])),
      ...Object.fromEntries(["prompt", "reused", "dense"].map((name) => [name, Number(part(name))])),
      ids: part("ids").split(" ").filter(Boolean).map(Number),
      turns: document.querySelectorAll("article").length,
      draft: document.getElementById("message").value,
      focus: document.activeElement.id,
    };
  });
}

// Type into several fields, which is quicker than Playwright's `fill` for each.
export function fill(values) {
  return page.evaluate((entries) => {
    for (const [id, value] of entries) {
      const input = document.getElementById(id);
      if (input.type !== "checkbox")
        Object.assign(input, { value }).dispatchEvent(new Event("input", { bubbles: true }));
      else if (input.checked !== value) input.click();
    }
  }, Object.entries(values));
}

// The first call begins the count.
export const gpuCalls = () => page.workers()[0].evaluate(countGpuCalls);
export const inWorker = (script) => page.workers()[0].evaluate(script);
export const countWorkers = () => page.workers().length;
export const finish = () => browser.close();
