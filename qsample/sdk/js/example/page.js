// The conversation and the streamed reply.
import { load } from "qsample";
import { fillSettings, readSettings } from "./settings.js";
import { addTurn, removeTurn, saveChat, turns, updateTurn } from "./transcript.js";

const $ = (id) => document.getElementById(id);
const DEVICES = { wasm: "WebAssembly", webgpu: "WebGPU" };
let model;
let stopper; // while a reply is under way

function conversation({ system }, earlier, content) {
  const history = earlier
    .filter((turn) => turn.isChat)
    .flatMap(({ message, text }) => [
      { role: "user", content: message },
      { role: "assistant", content: text },
    ]);
  return [...(system ? [{ role: "system", content: system }] : []), ...history, { role: "user", content }];
}

function begin(settings, content, signal) {
  const options = { ...settings.parameters, signal };
  try {
    if (!settings.isChat) return model.generate(content, options);
    return model.chat(conversation(settings, turns(), content), options);
  } catch (error) {
    throw error.code === "too_long" && error.field !== "min_tokens"
      ? new Error(whatIsTooLong(settings, content))
      : error;
  }
}

// A new chat helps only if the message would fit in one.
function whatIsTooLong(settings, content) {
  const fits = (message) => {
    try {
      return model.chat_prompt(conversation(settings, [], message)).length < model.max_context;
    } catch {
      return false;
    }
  };
  const room = `the model's ${model.max_context} tokens`;
  if (settings.isChat && settings.system && !fits("")) return `The system prompt is too long for ${room}. Shorten it.`;
  if (settings.isChat && fits(content)) return `The conversation has outgrown ${room}. Start a new chat.`;
  const both = settings.isChat && settings.system ? ", with the system prompt," : "";
  return `The message${both} is too long for ${room}. Shorten it.`;
}

function endingOf({ finish_reason, prompt_tokens, token_ids }) {
  if (finish_reason !== "length") return finish_reason === "cancelled" ? "Stopped" : "";
  const isFull = prompt_tokens + token_ids.length >= model.max_context;
  return isFull ? `Cut short: the model's ${model.max_context} tokens are full` : "Cut short at Max tokens";
}

async function show(reply, turn) {
  let firstTime;
  for await (const _ of reply.parts()) {
    const count = reply.token_ids.length;
    firstTime ??= performance.now();
    const rate = (1000 * (count - 1)) / (performance.now() - firstTime);
    updateTurn(turn, {
      text: reply.text.replace(/\ufffd+$/, ""), // a limit on the tokens may fall inside a character
      reasoning: reply.reasoning,
      summary:
        count > 1 && Number.isFinite(rate) ? `${count} tokens · ${rate.toFixed(1)} tokens/s` : `Tokens: ${count}`,
      ids: reply.token_ids.join(" "),
      reused: reply.cached_tokens,
      dense: reply.dense_steps,
    });
  }
  updateTurn(turn, { ending: endingOf(reply) });
}

async function send() {
  const message = $("message").value;
  const settings = model && !stopper && message.trim() && readSettings();
  if (!settings) return;
  let turn;
  setStopper(new AbortController());
  try {
    const reply = begin(settings, message, stopper.signal);
    $("message").value = $("error").textContent = "";
    const facts = { seed: String(reply.seed), prompt: reply.prompt_tokens, summary: "Reading the prompt…" };
    turn = addTurn({ message, text: "", isChat: settings.isChat, ...facts });
    await show(reply, turn);
  } catch (error) {
    if (turn) removeTurn(turn);
    $("message").value ||= message;
    $("error").textContent = error.message;
  }
  setStopper(undefined);
  saveChat();
}

// One button sends and stops, so that it keeps the focus.
function setStopper(controller) {
  stopper = controller;
  $("send").textContent = stopper ? "Stop" : "Send";
  $("new").disabled = Boolean(stopper);
  $("turns").ariaBusy = Boolean(stopper);
}

function showMode() {
  const isChat = $("template").checked;
  $("system").disabled = !isChat;
  $("message").placeholder = isChat ? "Write a message" : "Write the start of a text";
  $("status").textContent = isChat ? "Ready to chat" : "Ready to continue a text";
}

function showProgress(fraction) {
  $("progress").value = fraction;
  const percent = Math.floor(100 * fraction);
  $("status").textContent = percent < 100 ? `Loading the model… ${percent}%` : "Preparing the model…";
}

async function start() {
  model = await load("bundle", { onProgress: showProgress });
  fillSettings(model);
  $("model").textContent = $("model").title = model.name;
  $("device").textContent = DEVICES[model.device];
  if (model.why_not_webgpu) $("fallback").textContent = `It runs on the CPU: ${model.why_not_webgpu}.`;
  $("progress").hidden = true;
  $("send").disabled = false;
  $("template").onchange = showMode;
  showMode();
  setStopper(undefined);
}

$("send").onclick = (event) => {
  event.preventDefault();
  if (event.detail > 1) return; // the second click of a double click
  if (stopper) stopper.abort();
  else send();
};
$("send").onkeydown = (event) => {
  if (event.key === "Enter" && event.repeat) event.preventDefault(); // a held key would stop what it has just sent
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
addEventListener("keydown", ({ key, isComposing }) => key === "Escape" && !isComposing && stopper?.abort());
$("new").onclick = () => {
  turns().forEach(removeTurn);
  $("error").textContent = "";
};

window.hasBegun = true;
start().catch((error) => window.showLoadError(error.message));
