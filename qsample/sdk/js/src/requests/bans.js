// `suppress_tokens`, `bad_words` and `no_repeat_ngram_size`: tokens that may not come next, as in transformers.

export class Bans {
  #everAllowed;
  #words; // those of several tokens
  #ngram;

  // Returns nothing if the parameters ban nothing.
  static of({ suppress_tokens, bad_words, no_repeat_ngram_size }, { vocab_size, generation }, text) {
    if (!suppress_tokens.length && !bad_words.length && !no_repeat_ngram_size) return undefined;
    const words = bad_words.flatMap((word) => (typeof word === "string" ? spellingsOf(word, text) : [word]));
    const bans = new Bans();
    bans.#everAllowed = new Uint8Array(vocab_size).fill(1);
    for (const id of suppress_tokens) bans.#everAllowed[id] = 0;
    for (const [id] of words.filter((word) => word.length === 1)) {
      if (!generation.eos_token_ids.includes(id)) bans.#everAllowed[id] = 0; // or the request could never end
    }
    bans.#words = words.filter((word) => word.length > 1);
    bans.#ngram = no_repeat_ngram_size;
    return bans;
  }

  // A mask that is 1 for each id that may follow `tokens`.
  allowedAfter(tokens) {
    const mask = this.#everAllowed.slice();
    // Ban the last id of a run in `ids`, if the tokens end with the rest of that run.
    const ban = (ids, start, length) => {
      const offset = tokens.length - length + 1;
      let matched = 0;
      while (matched < length - 1 && ids[start + matched] === tokens[offset + matched]) matched++;
      if (matched === length - 1) mask[ids[start + matched]] = 0;
    };
    for (const word of this.#words) ban(word, 0, word.length);
    for (let start = 0; this.#ngram && start + this.#ngram <= tokens.length; start++) ban(tokens, start, this.#ngram);
    return mask;
  }
}

// A word has different tokens after a space, so both forms are banned.
function spellingsOf(word, text) {
  const tokenizer = text.needsTokenizer("bad_words");
  return [word, word.trimStart(), ` ${word.trimStart()}`].map((form) => tokenizer.encodePlain(form));
}
