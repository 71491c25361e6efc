// The texts and conversations in a bundle's tables for the C library, with the ids that Python gave them at export.
import { checksumOf } from "../bundle/manifest.js";
import { badFile } from "../errors.js";

const TABLE_VERSION = 1;

export const areSame = (ids, others) => JSON.stringify(ids) === JSON.stringify(others);

// Each is `{text, ids, decoded}`.
export async function tokenizerProbes(bundle) {
  return (await readTable(bundle, "tokenizer_table.json", (probe) => typeof probe?.text === "string"))?.probes ?? [];
}

// Each is `{messages, ids, now}`.
export async function chatProbes(bundle) {
  const table = await readTable(bundle, "chat_table.json", (probe) => Array.isArray(probe?.messages));
  if (table?.generation?.special_tokens !== (await checksumOf(bundle.manifest.generation.special_tokens))) return [];
  const [year, month, ...others] = Array.from(table.probe_time ?? []).slice(0, 6);
  return table.probes.map((probe) => ({ ...probe, now: new Date(year, month - 1, ...others) }));
}

// A table says nothing about this bundle if it holds a refusal, or was made from other files.
async function readTable(bundle, name, isProbe) {
  const table = bundle.has(name) ? await bundle.json(name) : undefined;
  if (table?.version !== TABLE_VERSION || "refusal" in table) return undefined;
  if (!Array.isArray(table.probes) || !table.probes.every(isProbe)) throw badFile(name, `${name} has no valid probes`);
  const isListed = ([file, checksum]) => bundle.manifest.files[file]?.xxh3_128 === checksum;
  return Object.entries(table.made_from ?? {}).every(isListed) ? table : undefined;
}
