// The conversation, the settings and the streamed reply.
import { Model } from "./model.js";
import { Codec } from "./text.js";

const $ = (id) => document.getElementById(id);
const numbers = [...document.querySelectorAll("input[type=number]")];

const model = await Model.load("bundle", (percent) => {
  $("progress").value = percent;
  $("status").textContent = percent < 100 ? `Loading the model… ${percent}%` : "Preparing the model…";
});
const codec = await Codec.load("bundle", model.manifest);
const { generation, max_context, options, source } = model.manifest;
let history = [];
let stopper;

function encode(content) {
  if (!$("template").checked) return codec.encode(content);
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  return codec.encodeChat([...system, ...history, { role: "user", content }]);
}

// Adds a message and an empty reply to the page. Returns them, and a function that sets the reply's parts by class.
function addTurn(content) {
  const turn = $("turn").content.firstElementChild.cloneNode(true);
  $("turns").append(turn);
  function show(parts) {
    const log = $("log");
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 48;
    for (const [name, text] of Object.entries(parts)) turn.querySelector(`.${name}`).textContent = text;
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }
  show({ message: content });
  turn.scrollIntoView({ block: "end" });
  return { turn, show };
}

async function reply(content, show) {
  const settings = Object.fromEntries(numbers.map((input) => [input.id, input.valueAsNumber]));
  const seed = $("seed").value ? BigInt($("seed").value) : crypto.getRandomValues(new BigUint64Array(1))[0];
  const prompt = encode(content);
  if ($("template").checked && history.length && prompt.length >= max_context) {
    throw new Error(`the conversation has outgrown the model's ${max_context} tokens: start a new chat`);
  }
  show({ prompt: prompt.length, reused: model.reusable(prompt), seed });

  const ids = [];
  let [text, dense, firstTime] = ["", 0, undefined];
  for await (const { token, isDense } of model.generate(prompt, { ...settings, seed, signal: stopper.signal })) {
    firstTime ??= performance.now();
    ids.push(token);
    if (isDense) dense += 1;
    if (!generation.eos_token_ids.includes(token)) text = codec.decode(ids);
    const rate = (1000 * (ids.length - 1)) / (performance.now() - firstTime);
    const summary = ids.length > 1 ? `${ids.length} tokens · ${rate.toFixed(1)} tokens/s` : "1 token";
    const whole = text.replace(/\ufffd+$/, ""); // the next token may complete a character
    show({ text: whole, ids: ids.join(" "), dense, summary });
  }
  show(ids.length ? { text } : { summary: "Stopped" });
  if ($("template").checked) history.push({ role: "user", content }, { role: "assistant", content: text });
}

async function send() {
  const content = $("message").value;
  const { turn, show } = addTurn(content);
  $("message").value = $("error").textContent = "";
  stopper = new AbortController();
  setBusy(true);
  try {
    await reply(content, show);
  } catch (error) {
    turn.remove();
    $("message").value ||= content;
    $("error").textContent = error.message;
  }
  setBusy(false);
  $("message").focus();
}

function setBusy(busy) {
  $("send").disabled = $("send").hidden = $("new").disabled = busy;
  $("stop").hidden = !busy;
  $("template").disabled = busy || !codec.hasTemplate;
  $("turns").ariaBusy = busy;
}

function startAfresh() {
  const isChat = $("template").checked;
  history = [];
  $("turns").replaceChildren();
  $("error").textContent = "";
  $("system").disabled = !isChat;
  $("message").placeholder = isChat ? "Write a message" : "Write the start of a text";
  $("status").textContent = isChat ? "Ready to chat" : "Ready to continue a text";
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!$("settings").checkValidity()) $("panel").open = true;
  if ($("settings").reportValidity()) send();
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("send").click();
};
$("stop").onclick = () => stopper.abort();
$("new").onclick = $("template").onchange = startAfresh;

for (const input of numbers) input.value = generation.defaults[input.id] ?? input.value;
$("top_k").max = options.max_top_k;
$("template").checked = codec.hasTemplate;
$("model").textContent = `${source.model} · ${options.quantize ?? options.dtype}`;
$("device").textContent = model.device;
if (model.whyNotWebGpu) $("fallback").textContent = `It runs on the CPU: ${model.whyNotWebGpu}.`;
$("progress").hidden = true;
startAfresh();
setBusy(false);
