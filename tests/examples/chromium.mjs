// Headless Chromium, given the paths of `playwright` and `chromium`. With `webgpu` it has a software GPU.
// With `quickStart` it does not optimise WebAssembly, which would take longer than a test's few tokens do.
import { createRequire } from "node:module";

export function launch(job) {
  const { chromium } = createRequire(import.meta.url)(job.playwright);
  return chromium.launch({
    executablePath: job.chromium,
    args: [
      ...(job.webgpu ? ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"] : ["--disable-gpu"]),
      "--disable-quic",
      ...(job.quickStart ? ["--js-flags=--liftoff-only"] : []),
      "--no-first-run",
      "--disable-background-networking",
      "--disable-component-update",
      "--disable-sync",
    ],
  });
}
