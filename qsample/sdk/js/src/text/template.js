// A chat template on @huggingface/jinja 0.5, mended where it differs from Python's Jinja.
import { Template } from "@huggingface/jinja";
import { badArgument, reasonOf, unsupported } from "../errors.js";
import { withoutLeading, withoutTrailing } from "./strings.js";

// What Python takes for white space.
export const SPACES =
  " \t\n\v\f\r\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a" +
  "\u2028\u2029\u202f\u205f\u3000";
// The library strips JavaScript's white space, and does so whichever characters it is given: Qwen's `strip("\n")`
// would take a reply's indentation. So the template calls these in place of its own, by names that it cannot spell.
const STRIPS = {
  "python lstrip": (text, characters) => withoutLeading(text, characters ?? SPACES),
  "python rstrip": (text, characters) => withoutTrailing(text, characters ?? SPACES),
  "python strip": (text, characters) =>
    withoutTrailing(withoutLeading(text, characters ?? SPACES), characters ?? SPACES),
};
STRIPS["python trim"] = (text, characters) => STRIPS["python strip"](text ?? "", characters);

// Returns a function from the template's variables to its text.
export function compile(source) {
  let template;
  try {
    template = new Template(source.replace(/\r\n?/g, "\n"));
    replaceStrips(template.parsed);
  } catch (error) {
    throw unsupported("messages", `this package cannot read the chat template: ${reasonOf(error)}`);
  }
  return (variables) => {
    try {
      return template.render({ add_generation_prompt: true, tools: null, documents: null, ...variables, ...STRIPS });
    } catch (error) {
      throw badArgument("messages", `the chat template fails on these messages: ${reasonOf(error)}`);
    }
  };
}

// Changes the syntax tree in place.
function replaceStrips(node) {
  if (typeof node !== "object" || !node) return;
  for (const child of node instanceof Map ? [...node].flat() : Object.values(node)) replaceStrips(child);
  const call = (name, text, others = []) => {
    const callee = { type: "Identifier", value: `python ${name}` };
    if (callee.value in STRIPS) Object.assign(node, { type: "CallExpression", callee, args: [text, ...others] });
  };
  const { type, callee, filter } = node;
  if (type === "FilterExpression" && (filter.callee ?? filter).value === "trim")
    call("trim", node.operand, filter.args);
  else if (type === "CallExpression" && callee.type === "MemberExpression" && !callee.computed) {
    call(callee.property.value, callee.object, node.args);
  }
}
