// Use the example page as a person would, and print what it showed once loaded and then after each request.
// The argument is {playwright, chromium, webgpu, timeout}. Each line of standard input is a visit, {url, requests}, and
// gets a line in answer. A request is {fields, template, follows, stop, screenshot}, and starts a new chat, unless it
// `follows` the one before.
import { createInterface } from "node:readline";
import { launch } from "./chromium.mjs";

const job = JSON.parse(process.argv[2]);
const browser = await launch({ ...job, quickStart: true });

// These run in the page.
function read() {
  const text = (selector) => document.querySelector(selector)?.textContent ?? "";
  const part = (name) => text(`article:last-child .${name}`);
  return {
    ...Object.fromEntries(["error", "status", "device", "fallback"].map((id) => [id, text(`#${id}`)])),
    ...Object.fromEntries(["message", "text", "seed"].map((name) => [name, part(name)])),
    ...Object.fromEntries(["prompt", "reused", "dense"].map((name) => [name, Number(part(name))])),
    ids: part("ids").split(" ").filter(Boolean).map(Number),
    draft: document.getElementById("message").value,
    streamed: window.streamed.splice(0),
  };
}

function watch() {
  window.streamed = [];
  const observer = new MutationObserver(() => {
    const reply = document.querySelector("article:last-child");
    if (!reply?.querySelector(".ids").textContent) return;
    window.streamed.push(reply.querySelector(".text").textContent);
    // From inside the page, so that the click lands on the first token however fast the model is.
    if (window.stopsAtOnce) document.getElementById("stop").click();
  });
  observer.observe(document.getElementById("turns"), { childList: true, subtree: true });
}

function fill({ values, stop }) {
  for (const [id, value] of Object.entries(values)) document.getElementById(id).value = value;
  window.stopsAtOnce = stop;
}

// This runs in the worker. ONNX Runtime makes a bind group for each kernel that it dispatches, but a replay of a
// captured step dispatches with the ones that it kept.
function countGpuCalls() {
  self.gpuCalls = { dispatchWorkgroups: 0, createBindGroup: 0 };
  for (const [owner, name] of [[GPUComputePassEncoder, "dispatchWorkgroups"], [GPUDevice, "createBindGroup"]]) {
    const call = owner.prototype[name];
    owner.prototype[name] = function (...given) {
      self.gpuCalls[name] += 1;
      return call.apply(this, given);
    };
  }
}

async function visit({ url, requests }) {
  const page = await browser.newPage({ viewport: { width: 1120, height: 720 } });
  page.setDefaultTimeout(job.timeout * 1000);
  page.on("console", (message) => console.error(message.text()));
  await page.goto(url);
  await page.evaluate(watch);
  await page.waitForSelector("#send:enabled, #error:not(:empty)");
  const shown = [await page.evaluate(read)];
  const [worker] = shown[0].device === "WebGPU" ? page.workers() : [];
  await worker?.evaluate(countGpuCalls);

  const fields = "#settings :is(input, textarea)";
  const initial = await page.$$eval(fields, (inputs) => inputs.map((input) => [input.id, input.value]));
  for (const { fields, template, follows, stop, screenshot } of shown[0].error ? [] : requests) {
    if (!follows) await page.click("#new");
    await page.setChecked("#template", template);
    await page.evaluate(fill, { values: { ...Object.fromEntries(initial), ...fields }, stop });
    await page.press("#message", "Enter");
    await page.waitForSelector("#send:enabled");
    shown.push({ ...(await page.evaluate(read)), gpuCalls: await worker?.evaluate(() => self.gpuCalls) });
    if (screenshot) await page.screenshot({ path: screenshot });
  }
  await page.close();
  return shown;
}

try {
  for await (const line of createInterface({ input: process.stdin })) {
    console.log(JSON.stringify(await visit(JSON.parse(line))));
  }
} finally {
  await browser.close();
}
