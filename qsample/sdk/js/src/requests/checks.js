// Checks of single values, one for each kind in tables.js. An error names the value, its range and what was given.
import { badArgument } from "../errors.js";
import { LIMITS } from "../tables.js";

function shown(value) {
  return typeof value === "string"
    ? JSON.stringify(value.slice(0, 60))
    : Array.isArray(value)
      ? "a list"
      : String(value);
}

export function refusal(field, rule, value, what = field) {
  return badArgument(field, `${what} must ${rule}, got ${shown(value)}`);
}

function checkRange(field, value, { low, high = Infinity }, what) {
  if (value >= low && value <= high) return value;
  throw refusal(field, high === Infinity ? `be at least ${low}` : `be between ${low} and ${high}`, value, what);
}

export function checkInteger(field, value, range, what) {
  if (!Number.isInteger(value)) throw refusal(field, "be an integer", value, what);
  return checkRange(field, value, range, what);
}

function checkNumber(field, value, range, what) {
  if (!Number.isFinite(value)) throw refusal(field, "be a finite number", value, what);
  return checkRange(field, value, range, what);
}

function checkSeed(field, value, range) {
  if (typeof value !== "bigint" && !Number.isSafeInteger(value)) {
    throw refusal(field, "be an integer, and a BigInt from 2^53 on", value);
  }
  return checkRange(field, value, range);
}

function checkBoolean(field, value) {
  if (typeof value !== "boolean") throw refusal(field, "be true or false", value);
  return value;
}

function checkList(field, value, most) {
  if (!Array.isArray(value) && !ArrayBuffer.isView(value)) throw refusal(field, "be a list", value);
  if (value.length > most) throw refusal(field, `hold at most ${most} entries`, value.length);
  return Array.from(value);
}

export function checkIds(field, value, { most = Infinity, vocabSize }) {
  const range = { low: 0, high: vocabSize - 1 };
  return checkList(field, value, most).map((id) => checkInteger(field, id, range, `a token id in ${field}`));
}

export function checkText(field, value, what = field) {
  if (typeof value !== "string") throw refusal(field, "be a string", value, what);
  const place = value.search(/\p{Surrogate}/u);
  if (place >= 0) throw badArgument(field, `${what} is not valid Unicode at character ${place + 1}`);
  return value;
}

// Each word is a string or, if `takesIds`, perhaps a list of ids.
function checkWords(field, value, { most, longest, takesIds, vocabSize }) {
  const words = checkList(field, typeof value === "string" && !takesIds ? [value] : value, most).map((given) => {
    const isText = typeof given === "string" || !takesIds;
    const word = isText ? checkText(field, given, `each of ${field}`) : checkIds(field, given, { vocabSize });
    checkRange(field, [...word].length, { low: 1, high: longest }, `the length of each of ${field}`);
    return word;
  });
  const total = words.reduce((sum, word) => sum + [...word].length, 0);
  if (total > LIMITS.words_length) throw refusal(field, `hold at most ${LIMITS.words_length} characters or ids`, total);
  return words;
}

// A Map or a plain object of numbers. Returns its entries.
function checkEntries(field, value, { most, ...range }) {
  if (typeof value !== "object" || Array.isArray(value)) throw refusal(field, "be an object or a Map", value);
  const entries = checkList(field, value instanceof Map ? [...value] : Object.entries(value), most);
  return entries.map(([key, number]) => [key, checkNumber(field, number, range, `${field}[${key}]`)]);
}

function checkBiases(field, value, limits) {
  const idOf = (key) => checkIds(field, [/^\d+$/.test(key) ? Number(key) : key], limits)[0];
  return new Map(checkEntries(field, value, limits).map(([key, bias]) => [idOf(key), bias]));
}

export const CHECKS = {
  integer: checkInteger,
  number: checkNumber,
  seed: checkSeed,
  boolean: checkBoolean,
  ids: checkIds,
  words: checkWords,
  biases: checkBiases,
  settings: (field, value, limits) => new Map(checkEntries(field, value, limits)),
};
