// Searching and trimming, as the rest of this folder needs them.

export const BLANKS = " \t\r\n";

// The source of a regular expression that matches exactly `text`.
export const escaped = (text) => text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");

// The source of one that matches any of `texts`, and the longest if several begin at one place.
export function anyOf(texts) {
  return (
    [...texts]
      .sort((a, b) => b.length - a.length)
      .map(escaped)
      .join("|") || "(?!)"
  );
}

// Digits that no message holds, and that a template's filters leave alone.
export function secretDigits() {
  return Array.from(crypto.getRandomValues(new Uint8Array(24)), (byte) => byte % 10).join("");
}

export function withoutLeading(text, characters) {
  const all = [...text];
  const start = all.findIndex((character) => !characters.includes(character));
  return start < 0 ? "" : all.slice(start).join("");
}

export function withoutTrailing(text, characters) {
  const all = [...text];
  return all.slice(0, all.findLastIndex((character) => !characters.includes(character)) + 1).join("");
}

// Where the end of `text` could be the beginning of `sign`, or the text's length.
export function beginningOf(sign, text, least = 0) {
  let place = Math.max(least, text.length - sign.length);
  while (place < text.length && !sign.startsWith(text.slice(place))) place++;
  return Math.min(place, text.length);
}
