// The page's end of the slot that worker.js holds.
import { wrap } from "comlink";
import { QsampleError } from "./errors.js";

const NOT_LOADED =
  "cannot load the package's worker.js. Check that the server has the scripts that your bundler wrote.";

export class WorkerSlot {
  #worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
  #remote = wrap(this.#worker);
  #pending = new Set(); // a function that rejects each call that has had no answer
  #ending; // the error of every call, once the worker is gone

  async open(...values) {
    this.#worker.onerror = ({ message }) => this.#end("unsupported", message ?? NOT_LOADED);
    const opened = await this.#call("open", ...values);
    this.#worker.onerror = ({ message }) =>
      this.#end("run_failed", `the model's worker has failed (${message}). Load the model again.`);
    return opened;
  }

  begin = (prefix) => this.#call("begin", prefix);
  step = (values) => this.#call("step", values);
  clear = () => this.#call("clear");
  close = () => this.#end("run_failed", "the model is closed");
  interrupt = this.close;

  #call(name, ...values) {
    return new Promise((resolve, reject) => {
      if (this.#ending) throw this.#ending;
      this.#pending.add(reject);
      this.#remote
        [name](...values)
        .then(resolve, reject)
        .finally(() => this.#pending.delete(reject));
    });
  }

  #end(code, message) {
    this.#worker.terminate();
    this.#ending ??= new QsampleError(code, message);
    for (const reject of this.#pending) reject(this.#ending);
  }
}
