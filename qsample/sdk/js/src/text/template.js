// A chat template, with the variables and the functions that Python gives it.
import { Environment, Template } from "@huggingface/jinja";
import { QsampleError, badArgument, reasonOf, unsupported } from "../errors.js";
import { strftime } from "./dates.js";
import { Mended } from "./interpreter.js";
import { range, wrapped } from "./python.js";

const DEFAULTS = { add_generation_prompt: true, tools: null, documents: null, range, raise_exception: refuse };
const CONSTANTS = { true: true, false: false, none: null, True: true, False: false, None: null };

// Returns a function from the template's variables, and perhaps the time, to its text.
export function compile(source) {
  let program;
  try {
    program = new Template(source.replace(/\r\n?/g, "\n")).parsed;
  } catch (error) {
    throw unsupported("messages", `this package cannot read the chat template: ${reasonOf(error)}`);
  }
  return (variables, now = new Date()) => {
    const all = { ...DEFAULTS, strftime_now: (format) => strftime(format, now), ...variables, ...CONSTANTS };
    const scope = new Environment();
    for (const [name, value] of Object.entries(all)) scope.setVariable(name, wrapped(value));
    try {
      return new Mended(scope).run(program).value;
    } catch (error) {
      if (error instanceof QsampleError) throw error;
      throw unsupported("messages", `this package cannot run the chat template on these messages: ${reasonOf(error)}`);
    }
  };
}

function refuse(message) {
  throw badArgument("messages", `the chat template refuses these messages: ${message}`);
}
