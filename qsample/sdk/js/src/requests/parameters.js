// A request's sampling parameters: the caller's, then the checkpoint's defaults, then the neutral values.
import { badArgument, unsupported } from "../errors.js";
import { BUILT_IN, PARAMETERS, PYTHON_ONLY } from "../tables.js";
import { CHECKS, refusal } from "./checks.js";

// Whether each built-in processor has an effect. Callers send all their settings, even for those left off.
const IS_ON = {
  repeat_last_n: (p) =>
    p.repeat_last_n >= 0 && (p.repetition_penalty !== 1 || p.presence_penalty || p.frequency_penalty),
  dry: (p) => p.dry_multiplier > 0 && p.dry_base >= 1 && p.dry_penalty_last_n !== 0,
  top_n_sigma: (p) => p.top_n_sigma > 0,
  typical_p: (p) => p.typical_p < 1 && p.temperature > 0,
  xtc: (p) => p.xtc_probability > 0 && p.xtc_threshold <= 0.5,
};

export const usesDry = IS_ON.dry;

export function readParameters(given, manifest) {
  const own = checkValues(given, manifest);
  const defaults = checkValues(manifest.generation.defaults ?? {}, manifest);
  // What the caller asked for outranks a default that contradicts it.
  if (defaults.min_tokens > own.max_tokens) defaults.min_tokens = own.max_tokens;
  if (own.min_tokens > defaults.max_tokens) defaults.max_tokens = own.min_tokens;
  const neutral = Object.fromEntries(Object.entries(PARAMETERS).map(([name, each]) => [name, each.neutral]));
  const parameters = { ...checkValues(neutral, manifest), ...defaults, ...own };

  const { min_tokens, max_tokens, top_k } = parameters;
  if (min_tokens > max_tokens) throw refusal("min_tokens", `not exceed max_tokens (${max_tokens})`, min_tokens);
  const { max_top_k } = manifest.options;
  if (top_k > max_top_k && top_k < manifest.num_valid) {
    const advice = "Set it lower or to 0, or export with a larger --max-top-k.";
    throw badArgument("top_k", `top_k must be at most ${max_top_k} for this model, got ${top_k}. ${advice}`);
  }
  checkInputs(parameters, manifest);
  return parameters;
}

// The values that are set. As in Python, null leaves a parameter unset.
export function checkValues(values, { vocab_size }) {
  const result = {};
  for (const [name, value] of Object.entries(values)) {
    if (Object.hasOwn(PYTHON_ONLY, name)) {
      if ((value ?? PYTHON_ONLY[name]) === PYTHON_ONLY[name]) continue;
      throw unsupported(name, `${name} needs qsample's Python library or its server`);
    }
    if (!Object.hasOwn(PARAMETERS, name)) throw badArgument(name, `unknown parameter ${name}${suggestionFor(name)}`);
    if (value === undefined || value === null) continue;
    const { kind, ...limits } = PARAMETERS[name];
    result[name] = CHECKS[kind](name, value, { ...limits, vocabSize: vocab_size });
  }
  return result;
}

function suggestionFor(name) {
  const snakeCase = name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
  return Object.hasOwn(PARAMETERS, snakeCase) ? `; did you mean ${snakeCase}?` : "";
}

// Refuse a parameter that would have an effect, if the bundle's graph cannot take it.
function checkInputs(parameters, { signature, processing }) {
  const has = (name) => signature.inputs.some((port) => port.name === name);
  for (const [processor, name] of Object.entries(BUILT_IN)) {
    if (IS_ON[processor](parameters) && !has(name)) {
      throw unsupported(name, `${name} is not in this bundle's graph. Export it with --processor ${processor}.`);
    }
  }
  for (const [name, { needs = [], neutral }] of Object.entries(PARAMETERS)) {
    const value = parameters[name] ?? neutral;
    const missing = value !== neutral && (value.length ?? value.size) !== 0 && needs.find((input) => !has(input));
    if (missing) throw unsupported(name, `${name} needs the input ${missing}, which this bundle lacks. Export again.`);
  }
  for (const name of parameters.extra.keys()) {
    if (!Object.hasOwn(processing?.settings ?? {}, name)) {
      throw badArgument("extra", `extra has ${name}, which is not a setting of this bundle's processors`);
    }
  }
}
