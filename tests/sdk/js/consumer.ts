// A typed program that uses the package. It is compiled, and then run, in a project that has only that installed.
import { load, QsampleError, type Message, type Model, type Reply, type SamplingParams } from "qsample";

declare const process: { argv: string[] };

const [bundle, settings] = process.argv.slice(2);
const model: Model = await load(bundle, { threads: 1, onProgress: (fraction) => fraction.toFixed() });
const messages: Message[] = [{ role: "user", content: "Hello" }];
const parameters: SamplingParams = { logit_bias: { 5: 0 }, stop: "never", ...JSON.parse(settings) };
const reply: Reply = model.chat(messages, { ...parameters, signal: new AbortController().signal });
let text = "";
for await (const piece of reply) text += piece satisfies string;

const refused: (string | undefined)[] = [];
const mistakes = [
  // @ts-expect-error: a parameter has a type
  () => model.generate("a", { temperature: "hot" }),
  // @ts-expect-error: grammars are not among the parameters
  () => model.generate([1, 2], { seed: 1n, regex: "a" }),
  // @ts-expect-error: a message needs its content
  () => model.chat([{ role: "user" }]),
];
for (const mistake of mistakes) {
  try {
    mistake();
  } catch (error) {
    if (error instanceof QsampleError) refused.push(error.field);
  }
}
const { token_ids, finish_reason } = await reply.finished;
console.log(JSON.stringify({ text, token_ids, finish_reason, refused }));
await model.close();
