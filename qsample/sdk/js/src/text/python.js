// What Python does with a template's values, where @huggingface/jinja does otherwise.
import { Environment } from "@huggingface/jinja";
import { withoutLeading, withoutTrailing } from "./strings.js";

// What Python takes for white space.
export const SPACES =
  " \t\n\v\f\r\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a" +
  "\u2028\u2029\u202f\u205f\u3000";
const LONGEST_RANGE = 100_000; // as in Jinja's sandbox

// The library does not export the classes of its values, but makes one of any variable.
export const wrapped = (plain) => new Environment().set("value", plain);

// Python's `str`.
export function printed(given) {
  const { type, value } = given;
  if (type === "UndefinedValue") return "";
  if (type === "NullValue") return "None";
  if (type === "BooleanValue") return value ? "True" : "False";
  if (["object", "function"].includes(typeof value)) throw new Error(`it prints a value of the type ${type}`);
  return given.toString();
}

// Python's `==`. The library's is JavaScript's, for which "1" equals 1, and no two lists are equal.
export function areEqual(left, right) {
  const [a, b] = [left.value, right.value];
  if ([a, b].every((each) => ["number", "boolean"].includes(typeof each))) return Number(a) === Number(b);
  if (left.type !== right.type) return false;
  if (Array.isArray(a)) return a.length === b.length && a.every((each, index) => areEqual(each, b[index]));
  if (a instanceof Map)
    return a.size === b.size && [...a].every(([key, each]) => b.has(key) && areEqual(each, b.get(key)));
  return (a ?? null) === (b ?? null);
}

export function range(...bounds) {
  const [start, stop, step = 1] = bounds.length === 1 ? [0, ...bounds] : bounds;
  if (![start, stop, step].every(Number.isInteger) || !step) throw new Error("range needs integers, and a step");
  const length = Math.ceil((stop - start) / step);
  if (length > LONGEST_RANGE) throw new Error(`a range may have at most ${LONGEST_RANGE} numbers`);
  return Array.from({ length }, (_, index) => start + index * step);
}

// The library strips JavaScript's white space, and does so whichever characters it is given: Qwen's `strip("\n")`
// would take a reply's indentation.
export const STRING_METHODS = {
  lstrip: (text, characters) => withoutLeading(text, characters ?? SPACES),
  rstrip: (text, characters) => withoutTrailing(text, characters ?? SPACES),
  strip: (text, characters) => withoutTrailing(withoutLeading(text, characters ?? SPACES), characters ?? SPACES),
  capitalize: (text) => text.toLowerCase().replace(/^./su, (first) => first.toUpperCase()),
  split(text, separator, most = -1) {
    if (separator === "") throw new Error("split needs a separator that is not empty");
    if (separator) {
      const pieces = text.split(separator);
      return most < 0 || most >= pieces.length
        ? pieces
        : [...pieces.slice(0, most), pieces.slice(most).join(separator)];
    }
    const words = [];
    for (const { 0: word, index } of text.matchAll(RegExp(`[^${SPACES}]+`, "g"))) {
      if (words.length === most) return [...words, text.slice(index)];
      words.push(word);
    }
    return words;
  },
};

// Jinja's filters that take any value, as its text.
export const TEXT_FILTERS = {
  string: (text) => text,
  trim: STRING_METHODS.strip,
  capitalize: STRING_METHODS.capitalize,
  lower: (text) => text.toLowerCase(),
  upper: (text) => text.toUpperCase(),
};
