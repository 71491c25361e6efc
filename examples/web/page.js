// The form, the tokenizer and the streamed text.
import { Tokenizer } from "@huggingface/tokenizers";
import { download, generate, load } from "./model.js";

const $ = (id) => document.getElementById(id);
const numbers = [...document.querySelectorAll("input[type=number]")];

const model = await load("bundle");
const tokenizer = new Tokenizer(await (await download("bundle/tokenizer.json")).json(), {});
const { generation, options, source } = model.manifest;
const decode = (ids) => tokenizer.decode(ids, { skip_special_tokens: true, clean_up_tokenization_spaces: false });
let stopped = false;

async function run() {
  const settings = Object.fromEntries(numbers.map((input) => [input.id, input.valueAsNumber]));
  const seed = $("seed").value ? BigInt($("seed").value) : crypto.getRandomValues(new BigUint64Array(1))[0];
  const prompt = tokenizer.encode($("prompt").value).ids;
  const ids = [];
  const started = performance.now();
  let text = "";
  $("echo").textContent = $("prompt").value;
  $("status").textContent = "Reading the prompt…";
  for await (const token of generate(model, prompt, { ...settings, seed })) {
    if (stopped) break;
    ids.push(token);
    // Decoded behind the prompt, since some tokenizers strip the first space of a text.
    if (!generation.eos_token_ids.includes(token)) text = decode([...prompt, ...ids]).slice(decode(prompt).length);
    $("text").textContent = text.replace(/\ufffd+$/, ""); // the next token may complete a character
    $("ids").textContent = ids.join(" ");
    const rate = (1000 * ids.length) / (performance.now() - started);
    $("status").textContent = `${ids.length} tokens · ${rate.toFixed(1)} tokens/s · seed ${seed}`;
  }
  $("text").textContent = text;
  if (!ids.length) $("status").textContent = "Stopped";
}

function setBusy(busy) {
  $("generate").disabled = busy;
  $("stop").disabled = !busy;
}

$("stop").onclick = () => (stopped = true);
$("form").onsubmit = async (event) => {
  event.preventDefault();
  for (const id of ["error", "text", "ids"]) $(id).textContent = "";
  stopped = false;
  setBusy(true);
  await run().catch(showError);
  setBusy(false);
};

for (const input of numbers) input.value = generation.defaults[input.id] ?? input.value;
$("top_k").max = options.max_top_k;
$("model").textContent = source.model;
$("status").textContent = "Ready";
setBusy(false);
