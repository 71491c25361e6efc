// Uses the package's handling of text, with no model. The argument is the package's folder.
import { pathToFileURL } from "node:url";

const source = (name) => import(pathToFileURL(`${process.argv[3]}/src/${name}.js`));
const names = ["bundle/bundle", "bundle/folder", "requests/request", "text/output", "text/text", "text/tokenizer"];
const { compile } = await source("text/template");
const { Bundle, Folder, Request, Output, Text, Tokenizer } = Object.assign(
  {},
  ...(await Promise.all(names.map(source))),
);

export function tokenize(json, texts, sequences) {
  const tokenizer = new Tokenizer(JSON.parse(json));
  return [texts.map((text) => tokenizer.encode(text)), sequences.map((ids) => tokenizer.decode(ids))];
}

// For each template, its text at the local time `now`, or the code and the message of its error.
export function renderEach(sources, variables, now) {
  return sources.map((each) => {
    try {
      return compile(each)(variables, new Date(now));
    } catch ({ code, message }) {
      return [code, message];
    }
  });
}

export async function encodeChat(folder, messages) {
  return (await Text.open(await Bundle.open(new Folder(folder)))).encodeChat(messages).ids;
}

// For each conversation, its ids or the code of its error.
export async function render(folder, conversations) {
  const text = await Text.open(await Bundle.open(new Folder(folder)));
  return conversations.map(([messages, variables]) => {
    try {
      return text.encodeChat(messages, variables).ids;
    } catch (error) {
      return error.code ?? error.stack;
    }
  });
}

// What a chat gives if its model says `tokens`: the text and reasoning after each, and the finish reason.
export async function replay(folder, messages, cases) {
  const bundle = await Bundle.open(new Folder(folder));
  const text = await Text.open(bundle);
  const { ids, turn } = text.encodeChat(messages);
  return cases.map(([tokens, parameters]) => {
    const request = new Request(ids, parameters, bundle.manifest, text);
    const output = new Output(text.tokenizer, request, { turn });
    const pieces = [];
    while (!request.finishReason) {
      request.append(tokens[request.generated]);
      const { text, reasoning } = output.advance();
      pieces.push([text, reasoning]);
    }
    return [pieces, request.finishReason];
  });
}
