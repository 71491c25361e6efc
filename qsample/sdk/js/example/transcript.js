// The turns on the page. A turn is a plain object, whose keys are the classes of the elements that show them.
import { recall, remember } from "./memory.js";

const $ = (id) => document.getElementById(id);
const elements = new Map(); // by turn, in order
const NEAR_THE_END = 48; // pixels within which the view follows a growing reply
const log = $("log");
const sizeOfLog = () => `${log.clientWidth} ${log.clientHeight}`;
let [isFollowing, knownSize] = [true, undefined];

export const turns = () => [...elements.keys()];

export function addTurn(turn) {
  elements.set(turn, $("turn").content.firstElementChild.cloneNode(true));
  $("turns").append(elements.get(turn));
  isFollowing = true;
  updateTurn(turn, turn);
  return turn;
}

export function updateTurn(turn, parts) {
  Object.assign(turn, parts);
  for (const [name, text] of Object.entries(parts)) elements.get(turn).querySelector(`.${name}`)?.replaceChildren(text);
  follow();
}

export function removeTurn(turn) {
  elements.get(turn).remove();
  elements.delete(turn);
}

export function saveChat() {
  remember(
    "turns",
    turns().map((turn) => ({ ending: "Stopped", ...turn })),
  );
  remember("draft", $("message").value);
}

function follow() {
  if (isFollowing) log.scrollTop = log.scrollHeight;
}

// Only the reader's own scrolling ends the following. A change of size, as when the settings open, scrolls too.
log.onscroll = () => {
  if (sizeOfLog() === knownSize) isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < NEAR_THE_END;
};
new ResizeObserver(() => {
  knownSize = sizeOfLog();
  follow();
}).observe(log);

(recall("turns") ?? []).forEach(addTurn);
$("message").value ||= recall("draft") ?? "";
addEventListener("pagehide", saveChat);
document.addEventListener("visibilitychange", saveChat); // a phone may discard a hidden tab without a pagehide
