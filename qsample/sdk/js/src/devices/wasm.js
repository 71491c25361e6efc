// The CPU, through ONNX Runtime's WebAssembly build, with the state updated in place.
//
// onnxruntime-web's `InferenceSession` copies every input into WebAssembly's memory and every output back, so a step
// would move the whole cache three times. This calls the module under it, where a tensor is an address and one tensor
// can be both an input and an output. Those functions may change between releases, so package.json pins the version.
import createRuntime from "onnxruntime-web/ort-wasm-simd-threaded.mjs";
import { reasonOf, unsupported } from "../errors.js";
import { withGraph } from "../graph/protobuf.js";
import { withoutTokenCounts } from "../graph/unpadded.js";

const ONNX_TYPES = { float32: 1, int32: 6, bool: 9, float16: 10 };
const ON_CPU = 1;
const OPTIMIZE_ALL = 99;
const LOG_ERRORS = 3;

let ort; // the module. A worker holds one model

function lastError() {
  const address = copyIn(new Uint32Array(2)); // a code, and the message's address
  ort._OrtGetLastError(address, address + 4);
  return new Error(ort.UTF8ToString(ort.getValue(address + 4, "*")));
}

function write(address, array) {
  ort.HEAPU8.set(new Uint8Array(array.buffer, array.byteOffset, array.byteLength), address);
}

function copyIn(array) {
  const address = ort._malloc(array.byteLength) >>> 0;
  if (!address) throw new Error("the model does not fit in WebAssembly's 4 GiB of memory");
  write(address, array);
  return address;
}

class Tensor {
  constructor(dtype, shape, array) {
    const [type, axes] = [ONNX_TYPES[dtype], copyIn(Uint32Array.from(shape))];
    [this.Typed, this.bytes, this.address] = [array.constructor, array.byteLength, copyIn(array)];
    this.handle = ort._OrtCreateTensor(type, this.address, array.byteLength, axes, shape.length, ON_CPU);
    ort._free(axes);
    if (!this.handle) throw lastError();
  }

  write(array) {
    write(this.address, array);
  }

  read() {
    return new this.Typed(ort.HEAPU8.slice(this.address, this.address + this.bytes).buffer);
  }

  release() {
    ort._OrtReleaseTensor(this.handle);
    ort._free(this.address);
  }
}

async function open({ model, externalData, signature }) {
  for (const { path, data } of externalData) ort.mountExternalData(path, data);
  const options = ort._OrtCreateSessionOptions(OPTIMIZE_ALL, false, false, 0, false, 0, 0, LOG_ERRORS, 0, 0);
  const edited = withGraph(model, withoutTokenCounts);
  const address = copyIn(edited);
  const session = await ort._OrtCreateSession(address, edited.length, options);
  ort._free(address);
  ort._OrtReleaseSessionOptions(options);
  ort.unmountExternalData();
  if (!session) throw lastError();

  async function run(inputs, outputs) {
    const temporary = [];
    const lend = (array) => {
      temporary.push(copyIn(array));
      return temporary.at(-1);
    };
    const cString = (text) => lend(new TextEncoder().encode(`${text}\0`));
    const names = (tensors) => lend(Uint32Array.from(tensors.keys(), cString));
    const handles = (tensors) => lend(Uint32Array.from(tensors.values(), (tensor) => tensor.handle));

    const read = [names(inputs), handles(inputs), inputs.size];
    const written = [names(outputs), outputs.size, handles(outputs)];
    const failed = await ort._OrtRun(session, ...read, ...written, 0);
    for (const each of temporary) ort._free(each);
    if (failed) throw lastError();
  }

  return { signature, run, close: () => ort._OrtReleaseSession(session) };
}

export async function openDevice({ threads = Math.min(4, Math.ceil(navigator.hardwareConcurrency / 2)) }) {
  // Threads need shared memory, which a browser gives only to a page that is served with COOP and COEP headers.
  const numThreads = globalThis.crossOriginIsolated ? threads : 1;
  ort = await createRuntime({ numThreads }).catch((error) => {
    const advice = "Check that the server has the .wasm files that your bundler wrote.";
    throw unsupported("device", `cannot load ort-wasm-simd-threaded.wasm. ${advice} (${reasonOf(error)})`);
  });
  if (ort._OrtInit(numThreads, LOG_ERRORS)) throw lastError();
  return {
    runtime: "onnxruntime-web on WebAssembly",
    open,
    allocate: (dtype, shape, array) => new Tensor(dtype, shape, array),
    updatesInPlace: () => true,
    read: async (tensors) => tensors.map((tensor) => tensor.read()),
  };
}
