// Runs requests on the one slot, each in its turn, and reuses what the cache holds of a prompt.
import { QsampleError, reasonOf } from "./errors.js";

const IDLE = 1; // the status of a row that is still inside its prompt
const FAILURES = { 2: "the logits hold NaN or +inf", 3: "every token is forbidden" };

export class Engine {
  #slot;
  #maxChunk;
  #maxRewind; // how many positions the state can go back from the furthest that it has reached
  #cached = []; // the ids whose keys and values the cache holds
  #reached = 0;
  #queue = Promise.resolve();

  constructor(slot, signature, maxChunk) {
    this.#slot = slot;
    this.#maxChunk = maxChunk;
    this.#maxRewind = Math.min(
      ...signature.state.map(({ role, ring }) => (role === "recurrent" ? 0 : (ring ?? Infinity))),
    );
  }

  // Run a request until it has a finish reason, which its caller may give it at any time. It does not wait for a
  // reader, so a reply that nobody reads holds up no other for good.
  run(request, listener) {
    const done = this.#queue.then(() => this.#run(request, listener));
    this.#queue = done.catch(() => {});
    return done;
  }

  close() {
    this.#slot.interrupt?.(); // a worker may never answer
    this.#queue = this.#queue.then(() => this.#slot.close());
    return this.#queue;
  }

  async #run(request, { onBegin, onToken }) {
    if (request.finishReason) return;
    this.#cached = request.tokens.slice(0, this.#reusable(request.tokens));
    if (!this.#cached.length) this.#reached = 0;
    onBegin(this.#cached.length);
    await this.#slot.begin(this.#cached);
    while (!request.finishReason) {
      const result = await this.#step(request);
      if (result.status !== IDLE && !request.finishReason) onToken(result);
    }
  }

  // How many ids at the start of `prompt` need not be read again. The last always is, to give logits.
  #reusable(prompt) {
    const shared = prompt.findIndex((id, position) => id !== this.#cached[position] || position === prompt.length - 1);
    return this.#reached - shared <= this.#maxRewind ? shared : 0;
  }

  async #step(request) {
    const start = this.#cached.length;
    const chunk = request.tokens.slice(start, start + this.#maxChunk);
    try {
      const place = { input_ids: chunk, num_tokens: chunk.length, start_position: start };
      const result = await this.#slot.step({ ...request.inputs(), ...place });
      if (result.token < 0 && result.status !== IDLE)
        throw new Error(FAILURES[result.status] ?? `status ${result.status}`);
      this.#cached.push(...chunk);
      this.#reached = Math.max(this.#reached, this.#cached.length);
      return result;
    } catch (error) {
      this.#cached = [];
      await this.#slot.clear();
      throw new QsampleError("run_failed", `no token could be drawn: ${reasonOf(error)}`);
    }
  }
}
