// Token ids in, token ids out. Nothing here touches the page.
import { proxy, wrap } from "./node_modules/comlink/dist/esm/comlink.min.mjs";
import { download } from "./bundle.js";

const IDLE = 1; // the status of a row that is still inside its prompt
const RULES = ["suppress_tokens", "bad_words", "no_repeat_ngram_size", "logit_bias", "stop"]; // defaults that are not graph inputs

export class Model {
  #slot;
  #cached = []; // the ids whose keys and values the cache holds

  // `onProgress` is told what percentage of the files has arrived.
  static async load(url, onProgress) {
    const manifest = await (await download(`${url}/qsample.json`)).json();
    if (manifest.kind !== "model") throw new Error(`${url} holds no model: make one with qsample export`);
    if (manifest.options.batch_size > 1 || manifest.options.prefill_length) {
      throw new Error("the bundle has a static axis: export without --batch-size and --prefill-length");
    }
    const rule = RULES.find((name) => name in manifest.generation.defaults);
    if (rule) throw new Error(`the checkpoint sets ${rule}, which this page cannot apply`);
    const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
    const opened = await new Promise((resolve, reject) => {
      worker.onerror = (event) => reject(new Error(event.message ?? "cannot load worker.js"));
      wrap(worker)(new URL(url, location.href).href, manifest, proxy(onProgress)).then(resolve, reject);
    });
    const model = new Model();
    model.#slot = opened.slot;
    return Object.assign(model, { manifest, device: await opened.device, whyNotWebGpu: await opened.whyNotWebGpu });
  }

  // How many ids at the start of `prompt` need not be read again. The last always is, to give logits.
  reusable(prompt) {
    return prompt.findIndex((id, position) => id !== this.#cached[position] || position === prompt.length - 1);
  }

  // Yield `{token, isDense}` for each id that follows `prompt`, until `signal` aborts.
  // `seed` is a BigInt, and `sampling` holds graph inputs, such as temperature and top_p.
  async *generate(prompt, { seed, max_tokens, signal, ...sampling }) {
    const { max_context, max_chunk, generation } = this.manifest;
    if (prompt.length < 1 || prompt.length >= max_context) {
      throw new Error(`the prompt must have 1 to ${max_context - 1} tokens, got ${prompt.length}`);
    }
    const eos = generation.eos_token_ids;
    const request = {
      ...generation.defaults,
      ...sampling,
      prompt_length: prompt.length,
      seed: Array.from({ length: 8 }, (_, i) => Number((seed >> BigInt(8 * i)) & 255n)),
      stop_token_ids: eos.length ? eos : -1,
    };

    const ids = [...prompt];
    const end = Math.min(prompt.length + max_tokens, max_context);
    this.#cached = prompt.slice(0, this.reusable(prompt));
    await this.#slot.begin(this.#cached);
    while (ids.length < end) {
      const chunk = ids.slice(this.#cached.length, this.#cached.length + max_chunk);
      const { token, status, isDense } = await this.#feed(chunk, request);
      if (signal?.aborted) return;
      if (status === IDLE) continue;
      ids.push(token);
      yield { token, isDense };
      if (eos.includes(token)) return;
    }
  }

  async #feed(chunk, request) {
    try {
      const place = { input_ids: chunk, num_tokens: chunk.length, start_position: this.#cached.length };
      const result = await this.#slot.step({ ...request, ...place });
      const hasFailed = result.token < 0 && result.status !== IDLE;
      if (hasFailed) throw new Error(`no token could be drawn: status ${result.status}`);
      this.#cached.push(...chunk);
      return result;
    } catch (error) {
      this.#cached = [];
      await this.#slot.clear();
      throw error;
    }
  }
}
