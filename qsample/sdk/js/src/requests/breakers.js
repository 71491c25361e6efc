// DRY's sequence breakers. The graph gets those that are one token, and the host watches for the longer ones.
import { PARAMETERS } from "../tables.js";

const NAME = "dry_sequence_breakers";
const byteLength = (text) => new TextEncoder().encode(text).length;

export class Breakers {
  #tokenizer;
  #texts; // those that may take several tokens
  #runs;
  #searched = 0; // how many of the request's tokens
  #latestEnd = 0;

  constructor(words, vocabSize, text) {
    // The usual ones are text, so a bundle with no tokenizer goes without.
    const goesWithout = !text.tokenizer && JSON.stringify(words) === JSON.stringify(PARAMETERS[NAME].neutral);
    const texts = goesWithout ? [] : words.filter((word) => typeof word === "string");
    const runs = words.filter((word) => typeof word !== "string");
    this.#tokenizer = texts.length ? text.needsTokenizer(NAME) : undefined;
    this.#texts = texts.filter((each) => byteLength(each) > 1);
    this.#runs = runs.filter((run) => run.length > 1);

    this.mask = new Uint8Array(vocabSize); // 1 for each id that holds a whole breaker
    for (const [id] of runs.filter((run) => run.length === 1)) this.mask[id] = 1;
    this.#tokenizer?.spellings().forEach((spelling, id) => {
      if (texts.some((each) => spelling.includes(each))) this.mask[id] = 1;
    });
  }

  // The position after the latest breaker of several tokens, or 0.
  latestEnd(tokens) {
    for (let end = tokens.length; end > this.#searched && end > this.#latestEnd; end--) {
      if (this.#endsAt(tokens, end)) this.#latestEnd = end;
    }
    this.#searched = tokens.length;
    return this.#latestEnd;
  }

  #endsAt(tokens, end) {
    const last = (count) => tokens.slice(Math.max(0, end - count), end);
    if (this.#runs.some((run) => String(last(run.length)) === String(run))) return true;
    return this.#texts.some((each) => this.#tokenizer.continuation(last(byteLength(each))).endsWith(each));
  }
}
