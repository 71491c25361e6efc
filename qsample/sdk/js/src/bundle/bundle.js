// A bundle's manifest and its files, each of which is checked against the manifest as it is read.
import { createXXHash128 } from "hash-wasm";
import { badFile } from "../errors.js";
import { MANIFEST, readManifest } from "./manifest.js";

export class Bundle {
  #source;

  // `source` is a `Folder` or a `Site`.
  static async open(source) {
    const chunks = [];
    for await (const chunk of source.chunks(MANIFEST, undefined, { isFresh: true })) chunks.push(chunk);
    return new Bundle(source, await readManifest(await new Blob(chunks).text(), source.place(MANIFEST)));
  }

  constructor(source, manifest) {
    this.#source = source;
    this.manifest = manifest;
  }

  has(name) {
    return Object.hasOwn(this.manifest.files, name);
  }

  // `onBytes` is told how many of the file's bytes have arrived.
  async bytes(name, onBytes) {
    const data = new Uint8Array(this.#record(name).size);
    await this.verify(name, (chunk, offset) => {
      data.set(chunk, offset);
      onBytes?.(offset + chunk.length);
    });
    return data;
  }

  async text(name) {
    return new TextDecoder().decode(await this.bytes(name));
  }

  async json(name) {
    const text = await this.text(name);
    try {
      return JSON.parse(text);
    } catch (error) {
      throw badFile(name, `${this.#source.place(name)} is not valid JSON: ${error.message}`);
    }
  }

  // Read a file through, and pass each chunk and its offset to `onChunk`.
  async verify(name, onChunk) {
    try {
      await this.#read(name, onChunk, { isFresh: false });
    } catch (error) {
      if (!this.#source.hasCache) throw error;
      await this.#read(name, onChunk, { isFresh: true }); // a cached wrong answer outlasts the server's fault
    }
  }

  async #read(name, onChunk, options) {
    const { size, xxh3_128 } = this.#record(name);
    const hash = await createXXHash128();
    let length = 0;
    for await (const chunk of this.#source.chunks(name, xxh3_128, options)) {
      if (length + chunk.length > size) throw this.#damaged(name, `has over ${size} bytes`, size);
      hash.update(chunk);
      onChunk?.(chunk, length);
      length += chunk.length;
    }
    if (length < size) throw this.#damaged(name, `has ${length} bytes`, size);
    if (hash.digest() !== xxh3_128) throw this.#damaged(name, "has another checksum", xxh3_128);
  }

  #record(name) {
    if (!this.has(name)) throw badFile(name, `${MANIFEST} does not list ${name}. Export the bundle again.`);
    return this.manifest.files[name];
  }

  #damaged(name, found, expected) {
    const fault = `${this.#source.place(name)} ${found}, and the manifest says ${expected}`;
    return badFile(name, `${fault}. Copy the bundle there again.`);
  }
}
