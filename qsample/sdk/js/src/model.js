// An open bundle. index.d.ts documents it.
import { signatureOf } from "./bundle/manifest.js";
import { Engine } from "./engine.js";
import { badArgument } from "./errors.js";
import { Reply } from "./reply.js";
import { checkIds, refusal } from "./requests/checks.js";
import { Request } from "./requests/request.js";
import { Output } from "./text/output.js";
import { Text } from "./text/text.js";

export class Model {
  #manifest;
  #text;
  #engine;
  #replies = new Set(); // those that have not finished
  #closing;

  static async open(bundle, { slot, device, target, why_not_webgpu }) {
    const { manifest } = bundle;
    const model = new Model();
    model.#manifest = manifest;
    model.#text = await Text.open(bundle);
    model.#engine = new Engine(slot, signatureOf(manifest, target), manifest.max_chunk);
    return Object.assign(model, {
      name: manifest.source?.model ?? "",
      device,
      target,
      why_not_webgpu,
      max_context: manifest.max_context,
      defaults: structuredClone(manifest.generation.defaults ?? {}),
      has_template: model.#text.hasTemplate,
    });
  }

  encode(text) {
    return this.#text.encode(text);
  }

  chat_prompt(messages, options) {
    const { chat_template_kwargs, ...others } = objectOf(options);
    for (const name of Object.keys(others)) throw badArgument(name, `unknown option ${name}`);
    return this.#text.encodeChat(messages, chat_template_kwargs).ids;
  }

  generate(prompt, options) {
    const given = typeof prompt === "string" ? this.encode(prompt) : prompt;
    const ids = checkIds("prompt", given, { vocabSize: this.#manifest.vocab_size });
    if (!ids.length) ids.push(this.#beginning());
    const continues = ids.some((id) => !this.#text.tokenizer?.specialIds.has(id));
    return this.#submit(ids, objectOf(options), { continues });
  }

  chat(messages, options) {
    const { chat_template_kwargs, ...others } = objectOf(options);
    const { ids, turn } = this.#text.encodeChat(messages, chat_template_kwargs);
    return this.#submit(checkIds("messages", ids, { vocabSize: this.#manifest.vocab_size }), others, { turn });
  }

  close() {
    for (const reply of this.#replies) reply.cancel();
    return (this.#closing ??= this.#engine.close());
  }

  #beginning() {
    const { bos_token_id } = this.#manifest.generation;
    if (Number.isInteger(bos_token_id)) return bos_token_id;
    throw badArgument("prompt", "the prompt is empty, and this model has no BOS token to start from");
  }

  #submit(ids, { signal, ...parameters }, reading) {
    if (this.#closing) throw badArgument("model", "the model is closed");
    if (signal && !(signal instanceof AbortSignal)) throw refusal("signal", "be an AbortSignal", signal);
    const request = new Request(ids, parameters, this.#manifest, this.#text);
    const { tokenizer } = this.#text;
    const reply = new Reply(this.#engine, request, tokenizer && new Output(tokenizer, request, reading), this.#text);

    const cancel = () => reply.cancel();
    const forget = () => {
      this.#replies.delete(reply);
      signal?.removeEventListener("abort", cancel);
    };
    this.#replies.add(reply);
    signal?.addEventListener("abort", cancel);
    reply.finished.then(forget, forget);
    if (signal?.aborted) cancel();
    return reply;
  }
}

function objectOf(options = {}) {
  if (typeof options !== "object" || !options) throw refusal("options", "be an object", options);
  return options;
}
