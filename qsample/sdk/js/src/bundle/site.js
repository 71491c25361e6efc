// A bundle's files, over HTTP.
//
// A file has its checksum in its address, so the browser may keep it for as long as the server allows, and still
// fetches the files of a bundle that replaces this one.
import { badFile } from "../errors.js";

const NOT_THERE = "Check that the server has the whole bundle at that address.";

export class Site {
  hasCache = true;

  constructor(url) {
    this.url = url;
  }

  place(name) {
    const folder = new URL(this.url);
    return `${folder.origin}${folder.pathname.replace(/\/$/, "")}/${encodeURIComponent(name)}`;
  }

  async *chunks(name, checksum, { isFresh } = {}) {
    const failure = (what) => badFile(name, `cannot load ${this.place(name)}: ${what}`);
    const address = this.place(name) + (checksum ? `?xxh3=${checksum}` : "");
    const response = await fetch(address, { cache: isFresh ? "reload" : "default" }).catch(() => {
      throw failure("the request failed. Check the connection, and that the server allows this page's origin.");
    });
    const isPage = response.headers.get("content-type")?.startsWith("text/html");
    if (!response.ok || isPage) {
      throw failure(`the server answered with ${response.ok ? "a web page" : `HTTP ${response.status}`}. ${NOT_THERE}`);
    }

    const reader = response.body.getReader();
    try {
      for (let read = await reader.read(); !read.done; read = await reader.read()) yield read.value;
    } catch {
      throw failure("the download was cut short. Check the connection, and load it again.");
    } finally {
      reader.cancel().catch(() => {});
    }
  }
}
