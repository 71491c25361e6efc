// Text and conversations to token ids, and back.
import { Template } from "./node_modules/@huggingface/jinja/dist/index.js";
import { Tokenizer } from "./node_modules/@huggingface/tokenizers/dist/tokenizers.min.mjs";
import { download } from "./bundle.js";

const TEMPLATE = "chat_template.jinja";

const plain = (tokenizer, text) => tokenizer.encode(text, { add_special_tokens: false }).ids;
const escapeRegExp = (text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");

export class Codec {
  #json;
  #tokenizer;
  #literal; // a tokenizer that knows no special tokens
  #specialPattern;
  #template;
  #specialNames; // `bos_token` and the like

  static async load(url, { files, generation }) {
    const json = await (await download(`${url}/tokenizer.json`)).json();
    const template = TEMPLATE in files ? await (await download(`${url}/${TEMPLATE}`)).text() : undefined;
    return new Codec(json, template, generation.special_tokens);
  }

  constructor(json, template, specialNames) {
    const spellings = json.added_tokens.filter((token) => token.special).map((token) => token.content);
    const longestFirst = spellings.sort((a, b) => b.length - a.length);
    this.#specialPattern = new RegExp(`(${longestFirst.map(escapeRegExp).join("|") || "(?!)"})`, "g");
    this.#json = json;
    this.#tokenizer = new Tokenizer(json, {});
    this.#template = template;
    this.#specialNames = specialNames;
  }

  get hasTemplate() {
    return this.#template !== undefined;
  }

  // Raw text, as transformers encodes it: with BOS if the model uses one, and special tokens recognised.
  encode(text) {
    return this.#tokenizer.encode(text).ids;
  }

  // A conversation through the template. A special token spelled out in a message stays plain text.
  encodeChat(messages) {
    // This breaks such a spelling until the template's own special tokens have been found.
    const guard = crypto.getRandomValues(new BigUint64Array(2)).join("");
    const escape = (text) => text.replace(this.#specialPattern, (found) => found[0] + guard + found.slice(1));
    const text = this.#render(messages.map(({ role, content }) => ({ role, content: escape(content) })));
    if (!text.includes(guard)) return plain(this.#tokenizer, text);

    const added_tokens = this.#json.added_tokens.filter((token) => !token.special);
    this.#literal ??= new Tokenizer({ ...this.#json, added_tokens }, {});
    return text.split(this.#specialPattern).flatMap((piece, index) => {
      return index % 2 ? this.#tokenizer.token_to_id(piece) : plain(this.#literal, piece.replaceAll(guard, ""));
    });
  }

  // A reply's text. It is decoded behind a letter, since some tokenizers strip the first space of a text.
  decode(ids) {
    const options = { skip_special_tokens: true, clean_up_tokenization_spaces: false };
    const leadIn = plain(this.#tokenizer, "a");
    return this.#tokenizer.decode([...leadIn, ...ids], options).slice(this.#tokenizer.decode(leadIn, options).length);
  }

  #render(messages) {
    const names = { ...this.#specialNames, messages, add_generation_prompt: true, tools: null, documents: null };
    try {
      return new Template(this.#template).render(names);
    } catch (error) {
      throw new Error(`the chat template failed: ${error.message}`);
    }
  }
}
