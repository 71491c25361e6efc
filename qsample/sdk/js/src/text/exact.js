// @huggingface/tokenizers 0.2, mended where it differs from Python's `tokenizers`. It throws for what it cannot follow.
import { Tokenizer } from "@huggingface/tokenizers";
import { anyOf, escaped } from "./strings.js";
import { normalized } from "./unicode.js";

// In these patterns the library gives `\s` Unicode's meaning, which JavaScript's lacks for U+0085 and U+FEFF.
const GPT2_WORDS = String.raw`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`;
const PUNCTUATION = "[\\p{P}$+<=>^`|~]";
const FOLLOWED = {
  normalizer: ["NFC", "NFD", "NFKC", "NFKD", "Prepend", "Replace"],
  model: ["BPE", "Unigram", "WordLevel"],
  post_processor: ["ByteLevel", "TemplateProcessing", "RobertaProcessing", "BertProcessing"],
  decoder: ["ByteLevel", "ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"],
};

export class Exact extends Tokenizer {
  #stripped; // the white space that added tokens take with them

  constructor(json) {
    check(json);
    // The library would strip JavaScript's white space beside these tokens.
    const stripping = json.added_tokens.filter((token) => !token.normalized || !json.normalizer);
    const plain = new Set(stripping);
    const added_tokens = json.added_tokens.map((each) =>
      plain.has(each) ? { ...each, lstrip: false, rstrip: false } : each,
    );
    const pre_tokenizer = { type: "Sequence", pretokenizers: stepsOf(json.pre_tokenizer).flatMap(splitting) };
    super({ ...json, added_tokens, pre_tokenizer }, { unk_token: json.model.unk_token });

    const [left, right] = ["lstrip", "rstrip"].map((side) =>
      stripping.filter((each) => each[side]).map((each) => each.content),
    );
    const space = String.raw`\p{White_Space}`;
    const pattern = `(?<!${space})${space}+(?=${anyOf(left)})|(?<=${anyOf(right)})${space}+`;
    this.#stripped = left.length || right.length ? new RegExp(pattern, "gu") : undefined;
    if (json.model.type === "BPE" && !json.model.unk_token) dropUnknownFirst(this.model);
    (this.decoder?.decoders ?? [this.decoder]).forEach(mendDecoder);
    mendNormalizer(this.normalizer);
  }

  encode(text, options) {
    return super.encode(this.#stripped ? text.replace(this.#stripped, "") : text, options);
  }
}

function stepsOf(part) {
  if (!part) return [];
  const { normalizers, pretokenizers, processors, decoders } = part;
  return part.type === "Sequence" ? (normalizers ?? pretokenizers ?? processors ?? decoders).flatMap(stepsOf) : [part];
}

function check(json) {
  for (const [part, types] of Object.entries(FOLLOWED)) {
    for (const { type } of stepsOf(json[part])) if (!types.includes(type)) throw new Error(`its ${part} has ${type}`);
  }
  const { model } = json;
  const options = { dropout: model.dropout, end_of_word_suffix: model.end_of_word_suffix };
  options.continuing_subword_prefix = model.continuing_subword_prefix;
  options.byte_fallback = model.type === "Unigram" && model.byte_fallback;
  options.single_word = json.added_tokens.some((token) => token.single_word);
  for (const [name, value] of Object.entries(options)) if (value) throw new Error(`it has ${name}`);
}

// A step of the pre-tokenizer, as steps that the library runs rightly.
function splitting(step) {
  const isolating = (Regex) => ({ type: "Split", pattern: { Regex }, behavior: "Isolated", invert: false });
  const { type, behavior, invert, pattern } = step;
  const character = [...(pattern?.String ?? "")].length === 1 && escaped(pattern.String);
  if (type === "ByteLevel") {
    if (step.use_regex === false) return [step];
    const spacing = { type: "Metaspace", replacement: " ", prepend_scheme: step.add_prefix_space ? "always" : "never" };
    return [spacing, isolating(GPT2_WORDS), { ...step, add_prefix_space: false, use_regex: false }];
  }
  if (type === "Digits") return [isolating(step.individual_digits ? "\\p{N}" : "\\p{N}+")];
  if (type === "Metaspace") {
    const mark = escaped(step.replacement);
    return step.split === false ? [step] : [step, isolating(`${mark}[^${mark}]*`)];
  }
  if (type === "Punctuation" && behavior === "Isolated") return [isolating(PUNCTUATION)];
  if (type === "Punctuation" && behavior === "Contiguous") return [isolating(`${PUNCTUATION}+`)];
  if (type === "Split" && behavior === "Isolated") return [{ ...step, invert: false }];
  if (type === "Split" && behavior === "Removed" && invert) return [step];
  if (type === "Split" && behavior === "MergedWithPrevious" && character && !invert) {
    return [isolating(`[^${character}]+${character}?|${character}`)];
  }
  throw new Error(`its pre_tokenizer has ${type}${behavior ? ` with ${behavior}` : ""}`);
}

// A character that has no token is dropped before the merges, so that its neighbours can merge.
function dropUnknownFirst(model) {
  const merge = model.bpe.bind(model);
  const has = (name) => model.tokens_to_ids.has(name);
  const hasByte = (byte) => has(`<0x${byte.toString(16).toUpperCase().padStart(2, "0")}>`);
  const isKnown = (character) =>
    has(character) || (model.byte_fallback && new TextEncoder().encode(character).every(hasByte));
  model.bpe = (word) => merge([...word].filter(isKnown).join(""));
}

function mendNormalizer(normalizer) {
  normalizer?.normalizers?.forEach(mendNormalizer);
  if (normalizer?.form) normalizer.normalize = (text) => normalized(text, normalizer.form);
}

function mendDecoder(decoder) {
  const { type, replacement, prepend_scheme } = decoder?.config ?? {};
  if (type === "Metaspace") {
    const spaceIn = (index) => (index || prepend_scheme === "never" ? " " : "");
    decoder.decode_chain = (tokens) => tokens.map((token, index) => token.replaceAll(replacement, spaceIn(index)));
  }
  if (type === "ByteFallback") decoder.text_decoder = { decode: decodeRun };
}

// One bad byte spoils a whole run of byte tokens.
function decodeRun(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch {
    return "\ufffd".repeat(bytes.length);
  }
}
