// The GPU. Every tensor is a buffer that stays there, and a step reads back two integers.

// Not `ort.all.min.mjs`: in 1.31 that holds another WebGPU back end, which draws other tokens and reports no error.
import * as ort from "./node_modules/onnxruntime-web/dist/ort.webgpu.min.mjs";

const PROVIDER = "ep.webgpuexecutionprovider";
const NOT_CAPTURED = "-1";
const LOG_ERRORS = 3;
const ALIGNMENT = 16; // kernels read whole vectors

let gpu; // the GPUDevice, which ONNX Runtime makes with its first session
let failure; // WebGPU does not throw: after an error, buffers just hold the wrong values

const padded = (bytes) => Math.ceil(bytes / ALIGNMENT) * ALIGNMENT;

function submit(record) {
  const commands = gpu.createCommandEncoder();
  record(commands);
  gpu.queue.submit([commands.finish()]);
}

class Tensor {
  constructor(dataType, dims, array) {
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    this.buffer = gpu.createBuffer({ size: padded(array.byteLength), usage });
    this.value = ort.Tensor.fromGpuBuffer(this.buffer, { dataType, dims });
    this.write(array);
  }

  write(array) {
    const bytes = new Uint8Array(this.buffer.size);
    bytes.set(new Uint8Array(array.buffer));
    gpu.queue.writeBuffer(this.buffer, 0, bytes);
  }

  copyFrom({ buffer }) {
    submit((commands) => commands.copyBufferToBuffer(buffer, 0, this.buffer, 0, buffer.size));
  }
}

async function open({ model, externalData }, { capture }) {
  const session = await ort.InferenceSession.create(model, {
    externalData,
    executionProviders: ["webgpu"],
    logSeverityLevel: LOG_ERRORS, // it would warn that the dense graph's loop is on the CPU
    preferredOutputLocation: "gpu-buffer",
    // The `enableGraphCapture` option would also fix the inputs for good, and a prompt has other shapes than a token.
    extra: { [`${PROVIDER}.enableGraphCapture`]: capture ? "1" : "0", [`${PROVIDER}.enableInt64`]: "1" },
  });
  if (!gpu) {
    gpu = await ort.env.webgpu.device;
    gpu.addEventListener("uncapturederror", ({ error }) => (failure ??= error));
    gpu.lost.then((loss) => (failure ??= loss));
  }

  const values = (tensors) => Object.fromEntries([...tensors].map(([name, tensor]) => [name, tensor.value]));
  return async (inputs, outputs, { replay }) => {
    await session.run(values(inputs), values(outputs), { extra: { gpu_graph_id: replay ? "0" : NOT_CAPTURED } });
  };
}

async function readFirst(tensors) {
  const usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
  const staging = gpu.createBuffer({ size: 4 * tensors.length, usage });
  submit((commands) => tensors.forEach(({ buffer }, i) => commands.copyBufferToBuffer(buffer, 0, staging, 4 * i, 4)));
  await staging.mapAsync(GPUMapMode.READ);
  const integers = [...new Int32Array(staging.getMappedRange())];
  staging.destroy();
  if (failure) throw new Error(`WebGPU failed: ${failure.message}`);
  return integers;
}

export const device = {
  name: "WebGPU",
  open,
  allocate: (dtype, shape, array) => new Tensor(dtype, shape, array),
  updatesInPlace: (port) => port.alias === "required",
  readFirst,
};
