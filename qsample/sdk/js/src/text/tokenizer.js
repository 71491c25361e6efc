// Text to token ids, and back.
import { Exact } from "./exact.js";
import { secretDigits } from "./strings.js";

export const INCOMPLETE = "\ufffd"; // what the bytes of half a character decode to

export class Tokenizer {
  #json;
  #core;
  #literal; // a tokenizer whose special tokens have names that nobody can guess
  #secret = secretDigits();
  #spellings;

  constructor(json) {
    this.#json = json;
    this.#core = new Exact(json);
    this.special = new Map(json.added_tokens.filter((each) => each.special).map(({ content, id }) => [content, id]));
    this.specialIds = new Set(this.special.values());
    // Decoded before an output, so that a decoder which strips the first space of a text leaves the output's alone.
    this.leadIn = this.encodePlain("a");
  }

  // Raw text, as transformers encodes it: with BOS if the model uses one, and special tokens recognised.
  encode(text) {
    return this.#core.encode(text).ids;
  }

  encodePlain(text) {
    return this.#core.encode(text, { add_special_tokens: false }).ids;
  }

  // Encode pieces that alternate between text and a special token. A special token spelled in the text stays text.
  encodeBetween(pieces) {
    const renamed = (name) => [...name][0] + this.#secret + name;
    const disguised = (token) => (token.special ? { ...token, content: renamed(token.content) } : token);
    this.#literal ??= new Exact({ ...this.#json, added_tokens: this.#json.added_tokens.map(disguised) });
    const text = pieces.map((piece, index) => (index % 2 ? renamed(piece) : piece)).join("");
    const { ids, tokens } = this.#literal.encode(text, { add_special_tokens: false });
    const { model } = this.#literal;
    const idOf = (piece) => model.tokens_to_ids.get(piece) ?? model.unk_token_id;
    return ids.flatMap((id, index) => {
      // A unigram model has its special tokens among its own pieces.
      const [name, piece] = [this.name(id), tokens[index]];
      const isSpelled = this.specialIds.has(id) && piece.includes(name) && piece !== renamed(name);
      return isSpelled && name !== this.#json.model.unk_token ? model.encode([...name]).map(idOf) : id;
    });
  }

  name(id) {
    return this.#core.id_to_token(id) ?? "";
  }

  isByte(id) {
    return /^<0x[0-9A-F]{2}>$/.test(this.name(id));
  }

  // Special tokens are spelled out. A model may have ids that its tokenizer lacks, and those have no text.
  decode(ids) {
    const known = ids.filter((id) => this.name(id));
    return known.length ? this.#core.decode(known, { clean_up_tokenization_spaces: false }) : "";
  }

  // The text that `ids` add to an earlier one.
  continuation(ids) {
    return this.decode([...this.leadIn, ...ids]).slice(this.decode(this.leadIn).length);
  }

  // The text of every token, by id.
  spellings() {
    return (this.#spellings ??= Array.from(this.#core.model.vocab, (_, id) => this.continuation([id])));
  }
}
