// Uses the package in Node. The argument is its folder.
import { pathToFileURL } from "node:url";

const { load } = await import(pathToFileURL(`${process.argv[3]}/src/node.js`));
const models = new Map();

// Each bundle is opened once, unless it is closed.
export async function open(bundle, options = { threads: 1 }) {
  if (!models.has(bundle)) models.set(bundle, await load(bundle, options));
  return models.get(bundle);
}

export async function close(bundle) {
  await models.get(bundle)?.close();
  models.delete(bundle);
}

const begin = (model, prompt, options) => model[prompt?.[0]?.role ? "chat" : "generate"](prompt, options);

async function read(reply) {
  const pieces = [];
  for await (const text of reply) pieces.push(text);
  return { ...reply, pieces };
}

export async function complete(bundle, prompt, options) {
  return read(begin(await open(bundle), prompt, options));
}

export async function completeIds(bundle, prompt, options) {
  return { ...(await begin(await open(bundle), prompt, options).finished) };
}

// Begin them all before any is read, and read the last one first.
export async function overlap(bundle, requests) {
  const model = await open(bundle);
  const replies = requests.map(([prompt, options]) => begin(model, prompt, options));
  const results = [];
  for (const reply of replies.toReversed()) results.unshift(await read(reply));
  return results;
}

// End replies in each of the ways that there are. The first is aborted once it has `count` tokens.
export async function cancel(bundle, prompt, options, count) {
  const model = await load(bundle, { threads: 1 });
  const [first, second] = [new AbortController(), new AbortController()];
  const aborted = begin(model, prompt, { ...options, signal: first.signal });
  const waiting = begin(model, prompt, { ...options, signal: second.signal });
  second.abort();
  await waiting.finished;
  const waitedFor = aborted.token_ids.length;
  for await (const _ of aborted.parts()) if (aborted.token_ids.length === count) first.abort();

  const early = await begin(model, prompt, { ...options, signal: AbortSignal.abort() }).finished;
  const left = begin(model, prompt, options);
  for await (const _ of left.parts()) break;
  const unread = begin(model, prompt, options);
  await unread[Symbol.asyncIterator]().return();
  const pending = begin(model, prompt, options);
  const parts = pending.parts();
  await Promise.all([parts.next(), parts.return()]);
  const whole = await begin(model, prompt, options).finished;
  const closed = begin(model, prompt, options);
  await closed.parts().next();
  await model.close();
  const afterClosing = await (async () => begin(model, prompt, options))().catch(({ message }) => message);
  return { aborted, waiting, waitedFor, early, left, unread, pending, whole, closed, afterClosing };
}

export const chatPrompt = async (bundle, ...values) => (await open(bundle)).chat_prompt(...values);
export const openUrl = (url) => load(new URL(url));

// How many bytes the runtime gives back at the last step of a request.
export async function bytesReturned(bundle, prompt, options) {
  const { InferenceSession } = (await import("onnxruntime-node")).default;
  const { run } = InferenceSession.prototype;
  let results;
  InferenceSession.prototype.run = async function (...given) {
    return (results = await run.apply(this, given));
  };
  await completeIds(bundle, prompt, options).finally(() => (InferenceSession.prototype.run = run));
  return Object.values(results).reduce((sum, { data }) => sum + data.byteLength, 0);
}

// Tokens a second, from the first token to the last.
export async function time(bundle, prompt, options) {
  const reply = begin(await open(bundle), prompt, options);
  let start;
  for await (const _ of reply.parts()) start ??= performance.now();
  return { text: reply.text, rate: (1000 * (reply.token_ids.length - 1)) / (performance.now() - start) };
}
