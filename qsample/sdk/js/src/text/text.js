// What a bundle has for text: a tokenizer and a chat template, or the reason why it has not.
import { QsampleError, reasonOf, unsupported } from "../errors.js";
import { checkText } from "../requests/checks.js";
import { LIMITS } from "../tables.js";
import { Chat } from "./chat.js";
import { areSame, chatProbes, tokenizerProbes } from "./probes.js";
import { Tokenizer } from "./tokenizer.js";

const TOKENIZER = "tokenizer.json";
const TEMPLATE = "chat_template.jinja";

export class Text {
  tokenizer;
  #chat;
  #whyNot = "this model came without a tokenizer";
  #context;

  static async open(bundle) {
    const text = new Text();
    text.#context = bundle.manifest.max_context;
    if (!bundle.has(TOKENIZER)) return text;
    const [json, probes] = [await bundle.json(TOKENIZER), await tokenizerProbes(bundle)];
    try {
      text.tokenizer = probed(new Tokenizer(json), probes);
    } catch (error) {
      text.#whyNot = `this package cannot follow the model's ${TOKENIZER} (${reasonOf(error)})`;
      return text;
    }
    if (bundle.has(TEMPLATE)) {
      text.#chat = new Chat(await bundle.text(TEMPLATE), text.tokenizer, bundle.manifest, await chatProbes(bundle));
    }
    return text;
  }

  get hasTemplate() {
    return this.#chat !== undefined;
  }

  needsTokenizer(field) {
    if (!this.tokenizer) throw unsupported(field, `${this.#whyNot}, so it takes and gives token ids only`);
    return this.tokenizer;
  }

  encode(prompt) {
    this.#checkLength("prompt", checkText("prompt", prompt).length);
    return this.needsTokenizer("prompt").encode(prompt);
  }

  // Returns the prompt's `ids`, and the `turn` that says how to read the reply's reasoning, if it can have any.
  encodeChat(messages, variables) {
    this.needsTokenizer("messages");
    if (!this.#chat) throw unsupported("messages", "this model has no chat template, so give it a raw prompt");
    return this.#chat.encode(messages, variables, (length) => this.#checkLength("messages", length));
  }

  // Before tokenizing, which would take long for a text that cannot fit anyway.
  #checkLength(field, length) {
    const most = LIMITS.characters_per_token * this.#context;
    if (length <= most) return;
    const fault = `the prompt has over ${most} characters, which cannot fit in the context of ${this.#context} tokens`;
    throw new QsampleError("too_long", `${fault}. Shorten it, or export with a larger --max-context.`, field);
  }
}

function probed(tokenizer, probes) {
  for (const { text, ids, decoded } of probes) {
    const isPlain = (id) => !tokenizer.specialIds.has(id);
    if (areSame(tokenizer.encode(text), ids) && tokenizer.decode(ids.filter(isPlain)) === decoded) continue;
    throw new Error(`it differs from Python on ${JSON.stringify(text.slice(0, 60))}`);
  }
  return tokenizer;
}
