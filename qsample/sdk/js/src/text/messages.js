// Check a conversation, and join its instructions as far as its template needs that to show them all.
import { badArgument, unsupported } from "../errors.js";
import { checkText } from "../requests/checks.js";

const INSTRUCTING = ["system", "developer"];
const REASONING = ["reasoning_content", "thinking", "reasoning"]; // callers use any; templates read the first two

export function readMessages(messages) {
  if (!Array.isArray(messages) || !messages.length) {
    throw badArgument("messages", "messages must be a non-empty list of {role, content}");
  }
  return Array.from(messages, (message, index) => {
    const name = `messages[${index}]`;
    const plain = Object.fromEntries(Object.entries(message ?? {}).filter(([, value]) => (value ?? null) !== null));
    if (plain.role === "tool" || plain.tool_calls?.length) {
      throw unsupported("messages", `${name} has to do with tools, which need qsample's Python library or its server`);
    }
    for (const key of ["role", "content"]) checkText("messages", plain[key], `${name}.${key}`);
    const reasoning = REASONING.map((key) => plain[key]).find((each) => each !== undefined);
    if (reasoning === undefined) return plain;
    return { thinking: reasoning, ...plain, reasoning_content: checkText("messages", reasoning, `${name}.reasoning`) };
  });
}

// Whether there are instructions besides a system message at the start, which is all that some templates take.
export function hasSeveralInstructions(messages) {
  return messages[0].role === "developer" || messages.slice(1).some(({ role }) => INSTRUCTING.includes(role));
}

// Find which instructions a template shows. `shows` says whether it shows every message of a conversation.
export function systemSupport(shows) {
  const [brief, kind] = ["Be brief.", "Be kind."].map((content) => ({ role: "system", content }));
  const [question, answer] = [
    { role: "user", content: "Where?" },
    { role: "assistant", content: "Here." },
  ];
  return {
    first: shows([kind, question]),
    several: shows([brief, kind, question]),
    later: shows([brief, question, answer, kind, question]),
    developer: shows([{ ...kind, role: "developer" }, question]),
  };
}

export function forSystemSupport(given, { first, several, later, developer }) {
  if (!first) return given;
  const renamed = (each) => (each.role === "developer" ? { ...each, role: "system" } : each);
  const messages = developer && several && later ? given : given.map(renamed);
  const instructs = messages.map(({ role }) => INSTRUCTING.includes(role));
  const leading = [...instructs, false].indexOf(false);
  const isJoined = (index) => index < leading || (instructs[index] && !later);
  const joined = messages.filter((_, index) => isJoined(index));
  if (joined.length === leading && (several || leading < 2)) return messages;
  const content = joined.map((each) => each.content).join("\n\n");
  return [{ role: "system", content }, ...messages.filter((_, index) => !isJoined(index))];
}
