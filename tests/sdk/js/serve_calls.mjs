// Call the functions of the script that the first argument names. Each line of standard input is `[name, values]`, and
// gets a line in answer. JSON has no BigInt, so one travels as a string such as "7n".
import { createInterface } from "node:readline";
import { pathToFileURL } from "node:url";

const functions = await import(pathToFileURL(process.argv[2]));
const revived = (_, value) =>
  typeof value === "string" && /^-?\d+n$/.test(value) ? BigInt(value.slice(0, -1)) : value;
const plain = (_, value) => (typeof value === "bigint" ? `${value}n` : value instanceof Map ? [...value] : value);

for await (const line of createInterface({ input: process.stdin })) {
  const [name, values] = JSON.parse(line, revived);
  try {
    console.log(JSON.stringify({ value: await functions[name](...values) }, plain));
  } catch ({ message, code, field }) {
    console.log(JSON.stringify({ thrown: { message, code, field } }));
  }
}
await functions.finish?.();
