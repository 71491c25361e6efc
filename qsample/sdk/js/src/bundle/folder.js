// A bundle's files, on a disk.
import { createReadStream } from "node:fs";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { badArgument, badFile } from "../errors.js";

const CHUNK_BYTES = 1 << 20;

export class Folder {
  constructor(path) {
    try {
      this.path = resolve(path instanceof URL ? fileURLToPath(path) : path);
    } catch (error) {
      throw badArgument("bundle", `in Node, bundle must be a folder on this machine, got ${path}: ${error.message}`);
    }
  }

  place(name) {
    return join(this.path, name);
  }

  async *chunks(name) {
    try {
      yield* createReadStream(this.place(name), { highWaterMark: CHUNK_BYTES });
    } catch (error) {
      throw badFile(name, `cannot read ${this.place(name)}: ${error.code}. Name a folder that qsample export wrote.`);
    }
  }
}
