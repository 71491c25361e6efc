// The CPU, through ONNX Runtime's WebAssembly build, with the state updated in place.
//
// onnxruntime-web's `InferenceSession` copies every input into WebAssembly's memory and every output back, so a step
// would move the whole cache three times. This calls the module under it, where a tensor is an address and one tensor
// can be both an input and an output. Those functions may change between releases, so package.json pins the version.
import createRuntime from "./node_modules/onnxruntime-web/dist/ort-wasm-simd-threaded.mjs";
import { dropTokenCounts } from "./unpadded.js";

const ONNX_TYPES = { float32: 1, int32: 6, bool: 9, float16: 10 };
const ON_CPU = 1;
const OPTIMIZE_ALL = 99;
const LOG_ERRORS = 3;

// Threads need shared memory, which a browser gives only to a page that is served with COOP and COEP headers.
const numThreads = globalThis.crossOriginIsolated ? Math.min(4, Math.ceil(navigator.hardwareConcurrency / 2)) : 1;
const ort = await createRuntime({ numThreads });
if (ort._OrtInit(numThreads, LOG_ERRORS)) throw lastError();

function lastError() {
  const address = copyIn(new Uint32Array(2)); // a code, and the message's address
  ort._OrtGetLastError(address, address + 4);
  return new Error(ort.UTF8ToString(ort.getValue(address + 4, "*")));
}

function write(address, array) {
  ort.HEAPU8.set(new Uint8Array(array.buffer, array.byteOffset, array.byteLength), address);
}

function copyIn(array) {
  const address = ort._malloc(array.byteLength);
  if (!address) throw new Error("the model does not fit in WebAssembly's 4 GiB of memory");
  write(address, array);
  return address;
}

class Tensor {
  constructor(dtype, shape, array) {
    const [type, axes] = [ONNX_TYPES[dtype], copyIn(Uint32Array.from(shape))];
    this.address = copyIn(array);
    this.handle = ort._OrtCreateTensor(type, this.address, array.byteLength, axes, shape.length, ON_CPU);
    ort._free(axes);
    if (!this.handle) throw lastError();
  }

  write(array) {
    write(this.address, array);
  }
}

async function open({ model, externalData }) {
  for (const { path, data } of externalData) ort.mountExternalData(path, data);
  const options = ort._OrtCreateSessionOptions(OPTIMIZE_ALL, false, false, 0, false, 0, 0, LOG_ERRORS, 0, 0);
  const address = copyIn(dropTokenCounts(model));
  const session = await ort._OrtCreateSession(address, model.length, options);
  if (!session) throw lastError();
  ort._free(address);
  ort._OrtReleaseSessionOptions(options);
  ort.unmountExternalData();

  return async (inputs, outputs) => {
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
  };
}

export const device = {
  name: "WebAssembly",
  open,
  allocate: (dtype, shape, array) => new Tensor(dtype, shape, array),
  updatesInPlace: () => true,
  readFirst: async (tensors) => tensors.map((tensor) => ort.getValue(tensor.address, "i32")),
};
