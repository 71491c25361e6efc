// The GPU. Every tensor is a buffer that stays there, and a step reads back two integers.

// Not `onnxruntime-web/all`: in 1.31 that holds another WebGPU back end, which fails the self-test.
import * as ort from "onnxruntime-web/webgpu";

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
    [this.Typed, this.length] = [array.constructor, array.length];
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

  release() {
    this.buffer.destroy();
  }
}

async function open({ model, externalData, signature }, { capture }) {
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
  async function run(inputs, outputs, { replay }) {
    await session.run(values(inputs), values(outputs), { extra: { gpu_graph_id: replay ? "0" : NOT_CAPTURED } });
  }

  return { signature, run, close: () => session.release() };
}

async function read(tensors) {
  let size = 0;
  const offsets = tensors.map(({ buffer }) => (size += buffer.size) - buffer.size);
  const staging = gpu.createBuffer({ size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
  submit((commands) => {
    tensors.forEach(({ buffer }, i) => commands.copyBufferToBuffer(buffer, 0, staging, offsets[i], buffer.size));
  });
  await staging.mapAsync(GPUMapMode.READ);
  const bytes = staging.getMappedRange().slice(0);
  staging.destroy();
  if (failure) throw new Error(`WebGPU failed: ${failure.message}`);
  return tensors.map(({ Typed, length }, i) => new Typed(bytes, offsets[i], length));
}

export function openDevice() {
  return {
    runtime: "onnxruntime-web on WebGPU",
    open,
    allocate: (dtype, shape, array) => new Tensor(dtype, shape, array),
    updatesInPlace: (port) => port.alias === "required",
    read,
  };
}
