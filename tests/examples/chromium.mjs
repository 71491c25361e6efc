// Headless Chromium, given the paths of `playwright` and `chromium`. With `webgpu` it has a software GPU.
import { createRequire } from "node:module";

export function launch(job) {
  const { chromium } = createRequire(import.meta.url)(job.playwright);
  return chromium.launch({
    executablePath: job.chromium,
    args: [
      ...(job.webgpu ? ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"] : ["--disable-gpu"]),
      "--disable-quic",
      "--no-first-run",
      "--disable-background-networking",
      "--disable-component-update",
      "--disable-sync",
    ],
  });
}
