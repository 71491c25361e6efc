// Read what comes before a reply's answer, as it arrives: its reasoning and, with some models, a preamble.
import { BLANKS, anyOf, beginningOf, withoutLeading, withoutTrailing } from "./strings.js";

const FIRST_MARK = 0xfdd0; // a format's special token is read as one of Unicode's 32 noncharacters from here on

export class Thoughts {
  marks = new Map(); // by the special token's id
  held = ""; // what is not yet known to be reasoning. Once that has ended, the start of the answer
  #marked;
  #format;
  #stage; // "start" of the reply or of one of its messages, "reasoning", "preamble", the "gap" after, or "ended"
  #isAtStart = true; // of a block, whose leading space is dropped
  #wasClosed = false;
  #hasPreamble = false;

  // `special` has the id of each special token, by its name.
  constructor({ format: { opening, closing, answers, preamble }, isReasoning }, special) {
    const all = [opening, closing, preamble, ...answers].join(" ");
    const names = [...special.keys()].filter((name) => all.includes(name));
    names.forEach((name, index) => this.marks.set(special.get(name), String.fromCharCode(FIRST_MARK + index)));
    const marked = (text) => text.replace(RegExp(anyOf(names), "g"), (name) => this.marks.get(special.get(name)));
    this.#marked = marked;
    this.#format = { opening: marked(opening), closing: marked(closing), preamble: marked(preamble) };
    this.#format.answers = answers.map(marked);
    this.#stage = isReasoning ? "reasoning" : "start";
    const [first] = this.#format.closing;
    this.end = answers.length && this.#isMark(first) ? first : ""; // the mark that ends an answer
  }

  get hasEnded() {
    return this.#stage === "ended";
  }

  // Takes text with the format's special tokens marked. Returns the reasoning and preamble that have become certain.
  feed(text, isLast) {
    this.held += text;
    const read = { reasoning: "", preamble: "" };
    let isAnswering = false;
    for (let stage; stage !== this.#stage && !this.hasEnded;) {
      stage = this.#stage;
      if (stage in read) read[stage] += this.#readBlock(isLast);
      else if (stage === "gap") this.#readGap(isLast);
      else if (this.#format.answers.length) isAnswering = this.#readHeader(isLast);
      else this.#begin(isLast);
    }
    this.#hasPreamble ||= read.preamble !== "";
    return { reasoning: read.reasoning, text: read.preamble + (this.#hasPreamble && isAnswering ? "\n\n" : "") };
  }

  // Whether the reasoning has ended with one of these stop strings, by which a caller asks for nothing more.
  isClosedBy(stops) {
    return this.#wasClosed && stops.some((stop) => this.#marked(stop.trim()) === this.#format.closing);
  }

  #begin(isLast) {
    const { opening } = this.#format;
    const text = withoutLeading(this.held, BLANKS);
    if (text.startsWith(opening)) this.#enter("reasoning", text.slice(opening.length));
    else if (isLast || !opening.startsWith(text)) this.#stage = "ended";
  }

  // Any header that is not the reasoning's or a preamble's begins the answer. Returns whether an answer's own was read.
  #readHeader(isLast) {
    const { opening, answers, preamble } = this.#format;
    const text = withoutLeading(this.held, BLANKS);
    const [start, end] = [opening[0], opening.at(-1)]; // special tokens, which every header has at its ends
    const isHeader = text.startsWith(start) && this.#isMark(start) && this.#isMark(end);
    const known = [[opening, "reasoning"], ...answers.map((each) => [each, "ended"]), [preamble, "preamble"]];
    const [header, stage] = known.find(([each]) => each && text.startsWith(each)) ?? [];
    if (header) this.#enter(stage, text.slice(header.length));
    else if (isHeader && text.includes(end)) this.#enter("ended", text.slice(text.indexOf(end) + 1));
    else if (!isHeader && !known.some(([each]) => each.startsWith(text))) this.#stage = "ended";
    else if (isLast) this.held = "";
    return stage === "ended";
  }

  #readBlock(isLast) {
    const { closing, answers } = this.#format;
    const text = this.#isAtStart ? withoutLeading(this.held, BLANKS) : this.held;
    const end = text.indexOf(closing);
    if (end >= 0) {
      this.#wasClosed = true;
      this.#enter(answers.length ? "start" : "gap", text.slice(end + closing.length));
      return withoutTrailing(text.slice(0, end), BLANKS);
    }
    const taken = isLast ? text : withoutTrailing(text.slice(0, beginningOf(closing, text)), BLANKS);
    this.held = text.slice(taken.length);
    this.#isAtStart &&= !taken;
    return taken;
  }

  #readGap(isLast) {
    this.held = withoutLeading(this.held, BLANKS);
    if (this.held || isLast) this.#stage = "ended";
  }

  #enter(stage, held) {
    [this.#stage, this.held, this.#isAtStart] = [stage, held, true];
  }

  #isMark(character) {
    return [...this.marks.values()].includes(character);
  }
}
