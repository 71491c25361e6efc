// A request while it runs: its tokens, the graph's inputs for it, and when it ends.
import { QsampleError } from "../errors.js";
import { PARAMETERS } from "../tables.js";
import { Bans } from "./bans.js";
import { Breakers } from "./breakers.js";
import { readParameters, usesDry } from "./parameters.js";

const SEED_BITS = 52; // so that a seed which the package chooses is an ordinary number

export class Request {
  finishReason = null;
  #inputs;
  #bans;
  #breakers;

  // `text` is the model's `Text`, whose tokenizer only some parameters need.
  constructor(prompt, given, manifest, text) {
    const parameters = readParameters(given, manifest);
    const { max_context, vocab_size, generation } = manifest;
    checkRoom(prompt.length, parameters.min_tokens, max_context);
    this.parameters = parameters;
    this.tokens = [...prompt]; // the prompt, then the output
    this.promptLength = prompt.length;
    this.maxLength = Math.min(max_context, prompt.length + (parameters.max_tokens ?? max_context));
    this.seed = parameters.seed ?? freshSeed();
    this.stopIds = new Set([...parameters.stop_token_ids, ...(parameters.ignore_eos ? [] : generation.eos_token_ids)]);
    if (parameters.stop.length) text.needsTokenizer("stop");
    this.#bans = Bans.of(parameters, manifest, text);
    this.#breakers = usesDry(parameters) ? new Breakers(parameters.dry_sequence_breakers, vocab_size, text) : undefined;

    const list = (values) => (values.length ? values : undefined);
    const scalars = Object.keys(PARAMETERS).filter((name) => PARAMETERS[name].isInput);
    this.#inputs = {
      ...Object.fromEntries([...scalars.map((name) => [name, parameters[name]]), ...parameters.extra]),
      top_k: Math.min(parameters.top_k, vocab_size),
      logprobs: Number(parameters.logprobs !== undefined),
      prompt_length: prompt.length,
      seed: Array.from({ length: 8 }, (_, i) => Number((BigInt(this.seed) >> BigInt(8 * i)) & 255n)),
      stop_token_ids: parameters.min_tokens ? list([...this.stopIds]) : undefined,
      logit_bias_ids: list([...parameters.logit_bias.keys()]),
      logit_bias_values: list([...parameters.logit_bias.values()]),
      dry_breakers: this.#breakers?.mask,
    };
  }

  get generated() {
    return this.tokens.length - this.promptLength;
  }

  // The graph's inputs for drawing the next token, apart from those that say what is fed.
  inputs() {
    const masks = this.#bans && { token_masks: this.#bans.allowedAfter(this.tokens), mask_index: 0 };
    return { ...this.#inputs, ...masks, dry_start: this.#breakers?.latestEnd(this.tokens) };
  }

  append(token) {
    this.tokens.push(token);
    if (this.stopIds.has(token)) this.finishReason = "stop";
    else if (this.tokens.length >= this.maxLength) this.finishReason = "length";
  }
}

function freshSeed() {
  return Number(BigInt.asUintN(SEED_BITS, crypto.getRandomValues(new BigUint64Array(1))[0]));
}

function checkRoom(length, least, context) {
  if (length >= context) {
    const fault = `the prompt has ${length} tokens, and with its output it must fit in the context of ${context}`;
    throw new QsampleError("too_long", `${fault}. Shorten it, or export with a larger --max-context.`, "prompt");
  }
  if (length + least > context) {
    throw new QsampleError("too_long", `min_tokens (${least}) does not fit in the context of ${context}`, "min_tokens");
  }
}
