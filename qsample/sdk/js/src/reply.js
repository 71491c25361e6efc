// A request's output, which grows whether or not anybody reads it. index.d.ts documents it.

export class Reply {
  text = "";
  reasoning = "";
  token_ids = [];
  finish_reason = null;
  cached_tokens = 0;
  dense_steps = 0;
  #request;
  #output;
  #modelText;
  #pieces = [];
  #settle;
  #readers = []; // a function that wakes each one that waits

  // `output` is absent if the model has no tokenizer.
  constructor(engine, request, output, modelText) {
    [this.#request, this.#output, this.#modelText] = [request, output, modelText];
    this.seed = request.seed;
    this.prompt_tokens = request.promptLength;
    if (request.parameters.logprobs !== undefined) this.logprobs = [];
    if (request.parameters.logprobs) this.top_logprobs = [];
    this.finished = new Promise((resolve, reject) => (this.#settle = { resolve, reject }));
    const listener = { onBegin: (count) => (this.cached_tokens = count), onToken: (drawn) => this.#add(drawn) };
    engine.run(request, listener).catch((error) => this.#fail(error));
  }

  cancel() {
    if (this.finish_reason) return;
    this.#request.finishReason = "cancelled";
    this.#publish();
  }

  parts() {
    return this.#cancelling(this.#parts());
  }

  [Symbol.asyncIterator]() {
    return this.#cancelling(this.#texts());
  }

  // A generator's own `finally` does not run if it is closed before its first read, and waits for a pending one.
  #cancelling(generator) {
    for (const name of ["return", "throw"]) {
      const close = generator[name].bind(generator);
      generator[name] = (value) => {
        this.cancel();
        return close(value);
      };
    }
    return generator;
  }

  async *#parts() {
    for (let read = 0; ; read++) {
      while (read === this.#pieces.length && !this.finish_reason) await new Promise((wake) => this.#readers.push(wake));
      if (read === this.#pieces.length) break;
      yield this.#pieces[read];
    }
    await this.finished;
  }

  async *#texts() {
    if (!this.#output) this.cancel();
    this.#modelText.needsTokenizer("prompt");
    for await (const { text } of this.#parts()) if (text) yield text;
  }

  #add({ token, isDense, logprob, topIds, topLogprobs }) {
    const count = this.#request.parameters.logprobs;
    this.#request.append(token);
    this.token_ids.push(token);
    this.dense_steps += Number(isDense);
    this.logprobs?.push(logprob);
    this.top_logprobs?.push(new Map(Array.from(topIds.subarray(0, count), (id, rank) => [id, topLogprobs[rank]])));
    this.#publish(token);
  }

  #publish(token_id) {
    const { text, reasoning } = this.#output?.advance() ?? { text: "", reasoning: "" };
    this.text += text;
    this.reasoning += reasoning;
    this.#pieces.push({ text, reasoning, token_id });
    this.finish_reason = this.#request.finishReason;
    if (this.finish_reason) this.#settle.resolve(this);
    this.#wake();
  }

  #fail(error) {
    this.finish_reason ??= "error";
    this.#settle.reject(error);
    this.#wake();
  }

  #wake() {
    for (const wake of this.#readers.splice(0)) wake();
  }
}
