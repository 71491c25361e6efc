// A request's output as text: piece by piece, apart from its reasoning, cut at stop strings, and in whole characters.
import { Stops } from "./stops.js";
import { withoutTrailing } from "./strings.js";
import { Thoughts } from "./thoughts.js";
import { INCOMPLETE } from "./tokenizer.js";

export class Output {
  #tokenizer;
  #request;
  #thoughts; // until the answer begins
  #marks;
  #end; // the mark that ends the answer, if there is one
  #stops; // they apply to the answer alone
  #text = ""; // the settled text, which no later token can change, without special tokens
  #shown = []; // the special tokens that have yet to be released, as `{place, token}`
  #context; // settled tokens that affect how later ones decode
  #fresh = [];
  #read;
  #released = 0;

  // An output that `continues` a text keeps its first space, which some tokenizers would strip.
  constructor(tokenizer, request, { continues, turn }) {
    [this.#tokenizer, this.#request, this.#read] = [tokenizer, request, request.promptLength];
    this.#thoughts = turn && new Thoughts(turn, tokenizer.special);
    this.#marks = this.#thoughts?.marks ?? new Map();
    this.#end = this.#thoughts?.end;
    this.#stops = turn ? undefined : this.#newStops();
    this.#context = continues ? tokenizer.leadIn : [];
  }

  // Call this after each token. Returns what has become safe to show, and finishes the request at a stop string.
  advance() {
    const piece = this.#thoughts ? this.#think() : { text: "", reasoning: "" };
    if (!this.#thoughts) {
      this.#settle();
      const text = this.#release();
      const end = this.#end ? text.indexOf(this.#end) : -1;
      if (end >= 0) this.#request.finishReason = "stop";
      piece.text += end < 0 ? text : text.slice(0, end);
    }
    return { text: this.#unmarked(piece.text), reasoning: this.#unmarked(piece.reasoning) };
  }

  // Read what precedes the answer. Once that has ended, leave only the start of the answer as the text.
  #think() {
    const [request, thoughts] = [this.#request, this.#thoughts];
    this.#settle();
    const piece = thoughts.feed(this.#release(), Boolean(request.finishReason));
    [this.#text, this.#released] = ["", 0];
    if (thoughts.isClosedBy(request.parameters.stop)) request.finishReason = "stop";
    else if (thoughts.hasEnded) {
      [this.#thoughts, this.#stops] = [undefined, this.#newStops()];
      const tokens = new Map([...this.#marks].map(([token, mark]) => [mark, token]));
      for (const character of thoughts.held) {
        if (tokens.has(character)) this.#shown.push({ place: this.#text.length, token: tokens.get(character) });
        else this.#text += character;
      }
    }
    return piece;
  }

  #newStops() {
    const { stop } = this.#request.parameters;
    return stop.length ? new Stops(stop) : undefined;
  }

  #settle() {
    const request = this.#request;
    const name = this.#readTokens();
    const addition = this.#addition();
    const whole = withoutTrailing(addition, INCOMPLETE);
    const cut = this.#stops?.find(this.#text + whole, name);
    // In a run of byte tokens, one later bad byte spoils them all.
    const isSettled = addition && addition === whole && !this.#tokenizer.isByte(this.#fresh.at(-1));
    if (request.finishReason === "cancelled") this.#append(whole || this.#wholeBytes());
    else if (cut !== undefined && request.generated >= request.parameters.min_tokens) {
      this.#text = (this.#text + addition).slice(0, cut);
      this.#shown = this.#shown.filter((each) => this.#isBeforeStop(each));
      request.finishReason = "stop";
    } else if (request.finishReason || isSettled) this.#append(addition);
  }

  // The whole characters in a run of byte tokens that ends inside one.
  #wholeBytes() {
    const shorter = [1, 2, 3].map((dropped) => this.#addition(this.#fresh.slice(0, -dropped)));
    return shorter.find((text) => !text.endsWith(INCOMPLETE)) ?? "";
  }

  // Returns the last new token's name if it is special.
  #readTokens() {
    const { tokens, finishReason, stopIds } = this.#request;
    const { specialIds, leadIn } = this.#tokenizer;
    const added = tokens.slice(this.#read);
    this.#read = tokens.length;
    if (finishReason === "stop" && stopIds.has(added.at(-1))) added.pop();
    for (const token of added) {
      if (!specialIds.has(token)) this.#fresh.push(token);
      else if (this.#spelled(token)) {
        this.#append(this.#addition());
        this.#context = leadIn;
        this.#shown.push({ place: this.#text.length, token });
      }
    }
    return specialIds.has(added.at(-1)) ? this.#tokenizer.name(added.at(-1)) : "";
  }

  #visibleName(special) {
    return this.#request.parameters.skip_special_tokens ? "" : this.#tokenizer.name(special);
  }

  #spelled(special) {
    return this.#marks.get(special) ?? this.#visibleName(special);
  }

  #unmarked(marked) {
    return [...this.#marks].reduce((text, [token, mark]) => text.split(mark).join(this.#visibleName(token)), marked);
  }

  #addition(fresh = this.#fresh) {
    const before = [...this.#tokenizer.decode(this.#context)].length;
    return [...this.#tokenizer.decode([...this.#context, ...fresh])].slice(before).join("");
  }

  #append(addition) {
    this.#text += addition;
    [this.#context, this.#fresh] = [this.#fresh, []];
  }

  #isBeforeStop({ place, token }) {
    const name = this.#tokenizer.name(token);
    const isInAStop = this.#request.parameters.stop.some((stop) => stop.includes(name) || name.includes(stop));
    return place < this.#text.length || (place === this.#text.length && !isInAStop);
  }

  #release() {
    const stops = this.#request.finishReason ? undefined : this.#stops;
    const end = stops?.safeLength(this.#text, this.#released) ?? this.#text.length;
    let text = "";
    while (this.#shown.length && (!stops || this.#shown[0].place < end)) {
      const { place, token } = this.#shown.shift();
      text += this.#text.slice(this.#released, place) + this.#spelled(token);
      this.#released = Math.max(this.#released, place);
    }
    text += this.#text.slice(this.#released, end);
    this.#released = Math.max(this.#released, end);
    return text;
  }
}
