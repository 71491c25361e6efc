// Render messages as ids. Only the template can write special tokens: one that a message spells out stays text.
import { badArgument, unsupported } from "../errors.js";
import { checkText } from "../requests/checks.js";
import { REASONING_FORMATS } from "../tables.js";
import { forSystemSupport, hasSeveralInstructions, readMessages, systemSupport } from "./messages.js";
import { areSame } from "./probes.js";
import { SPACES } from "./python.js";
import { anyOf, secretDigits, withoutTrailing } from "./strings.js";
import { compile } from "./template.js";

const MAX_DEPTH = 64;
// Where a message could spell a special token, the first character is replaced by GUARD and its code point while the
// template runs.
const GUARD = secretDigits();
const hidden = (text) => text.replace(/^./su, (first) => GUARD + String(first.codePointAt(0)).padStart(7, "0"));
const revealed = (text) => text.replace(RegExp(`${GUARD}(\\d{7})`, "g"), (_, code) => String.fromCodePoint(code));

export class Chat {
  #source;
  #tokenizer;
  #generation;
  #special; // matches a special token's name
  #beginnings = new Set(); // of those names
  #longest = 0;
  #probes;
  #template;
  #isLikePython;
  #needsParts;
  #systemSupport;

  constructor(source, tokenizer, { generation }, probes) {
    [this.#source, this.#tokenizer, this.#generation, this.#probes] = [source, tokenizer, generation, probes];
    this.#special = new RegExp(`(${anyOf(tokenizer.special.keys())})`, "g");
    for (const name of tokenizer.special.keys()) {
      for (let end = 1; end < name.length; end++) this.#beginnings.add(name.slice(0, end));
      this.#longest = Math.max(this.#longest, name.length);
    }
  }

  // `checkLength` is told how many characters there are, and throws if that is too many.
  encode(given, variables, checkLength) {
    const own = variables ?? {};
    if (typeof own !== "object" || Array.isArray(own) || "messages" in own || "tools" in own) {
      throw badArgument("chat_template_kwargs", "chat_template_kwargs must be an object without messages or tools");
    }
    let messages = readMessages(given);
    checkLength(messages.reduce((sum, { content }) => sum + content.length, 0));
    this.#template ??= compile(this.#source);
    this.#isLikePython ??= this.#probes.every(({ messages, ids, now }) =>
      areSame(this.#tokenizer.encodePlain(this.#render({ messages }, now)), ids),
    );
    if (!this.#isLikePython) {
      const fault = "this package renders the chat template otherwise than Python did for chat_table.json";
      throw unsupported("messages", `${fault}, so give the model a raw prompt`);
    }
    if (hasSeveralInstructions(messages)) {
      this.#systemSupport ??= systemSupport((sample) => this.#shows(sample, (each) => this.#render(each)));
      messages = forSystemSupport(messages, this.#systemSupport);
    }

    const guarded = this.#render({ ...this.#guarded(own, "chat_template_kwargs"), messages: this.#guarded(messages) });
    const pieces = guarded.split(this.#special).map(revealed); // text, a special token, text, and so on
    const text = pieces.join("");
    checkLength(text.length);
    const spellsNone = JSON.stringify(text.split(this.#special)) === JSON.stringify(pieces);
    const ids = spellsNone ? this.#tokenizer.encodePlain(text) : this.#tokenizer.encodeBetween(pieces);
    const bos = this.#generation.chat_bos ?? ids[0];
    return { ids: ids[0] === bos ? ids : [bos, ...ids], turn: this.#turnAfter(text) };
  }

  #render(variables, now) {
    const render = (each) => this.#template({ ...this.#generation.special_tokens, ...each }, now);
    const inParts = (each) => {
      const messages = each.messages.map((one) => ({ ...one, content: [{ type: "text", text: one.content }] }));
      return render({ ...each, messages });
    };
    // Some vision models' templates leave out a message whose content is a string.
    const sample = [{ role: "user", content: GUARD }];
    this.#needsParts ??= this.#source.includes("image") && !this.#shows(sample, render) && this.#shows(sample, inParts);
    return this.#needsParts ? inParts(variables) : render(variables);
  }

  #shows(messages, render) {
    try {
      const text = render({ messages });
      return messages.every(({ content }) => text.includes(content));
    } catch {
      return false;
    }
  }

  // A copy of a value as JSON's types only, with every special token's name hidden.
  #guarded(value, field = "messages", depth = 0) {
    if (depth > MAX_DEPTH) throw badArgument(field, `${field} may be nested at most ${MAX_DEPTH} deep`);
    const copy = (each) => this.#guarded(each, field, depth + 1);
    if (typeof value === "string") return this.#hide(checkText(field, value));
    if (Array.isArray(value)) return value.map(copy);
    if (typeof value === "object" && value)
      return Object.fromEntries(Object.entries(value).map((pair) => pair.map(copy)));
    return ["number", "boolean"].includes(typeof value) ? value : null;
  }

  #hide(given) {
    const text = given.replace(this.#special, hidden);
    const end = withoutTrailing(text, SPACES).length; // the template's own text might complete what stands here
    for (let start = Math.max(0, end - this.#longest); start < end; start++) {
      const isBeginning = this.#beginnings.has(text.slice(start, end)) && !/[\p{L}\p{N}]/u.test(text[start]);
      if (isBeginning) return text.slice(0, start) + hidden(text.slice(start));
    }
    return text;
  }

  // The format of the reasoning that can follow a prompt, and whether the prompt has opened it.
  #turnAfter(text) {
    const own = (this.#generation.reasoning_formats ?? []).map((each) => ({ answers: [], preamble: "", ...each }));
    // A format with headers is known by its opening alone, since its closing may end any message.
    const isNamed = ({ opening, closing, answers }) =>
      this.#source.includes(opening) || (this.#source.includes(closing) && !answers.length);
    const fallback = this.#generation.has_only_own_formats ? own[0] : undefined;
    const format = [...own, ...REASONING_FORMATS].find(isNamed) ?? fallback;
    const prompt = text.trimEnd();
    if (!format || format.answers.some((header) => prompt.endsWith(header))) return undefined;
    return { format, isReasoning: prompt.endsWith(format.opening) };
  }
}
