// The turns on the page. A turn is a plain object, whose keys are the classes of the elements that show them.
import { recall, remember } from "./memory.js";

const $ = (id) => document.getElementById(id);
const elements = new Map(); // by turn, in order
const NEAR_THE_END = 48; // pixels within which the view follows a growing reply

export const turns = () => [...elements.keys()];

export function addTurn(turn) {
  elements.set(turn, $("turn").content.firstElementChild.cloneNode(true));
  $("turns").append(elements.get(turn));
  updateTurn(turn, turn);
  $("log").scrollTop = $("log").scrollHeight;
  return turn;
}

export function updateTurn(turn, parts) {
  const log = $("log");
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END;
  Object.assign(turn, parts);
  for (const [name, text] of Object.entries(parts)) elements.get(turn).querySelector(`.${name}`)?.replaceChildren(text);
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

export function removeTurn(turn) {
  elements.get(turn).remove();
  elements.delete(turn);
}

(recall("turns") ?? []).forEach(addTurn);
$("message").value ||= recall("draft") ?? "";
addEventListener("pagehide", () => {
  remember(
    "turns",
    turns().map((turn) => ({ ending: "Stopped", ...turn })),
  );
  remember("draft", $("message").value);
});
