// Find stop strings in an output that grows. A special token adds nothing to its text, but its name can stop it.
import { beginningOf } from "./strings.js";

export class Stops {
  #strings;
  #longest;
  #searched = 0; // how much of the text
  #names = []; // the special tokens so far, as `{place, name}`

  constructor(strings) {
    this.#strings = strings;
    this.#longest = Math.max(...strings.map((each) => each.length));
  }

  // The offset of the first stop string that the new end of `text`, or a special token's `name`, completes.
  find(text, name) {
    const found = this.#views(text, name).flatMap((view) =>
      this.#strings.map((each) => view.places[view.text.indexOf(each, view.searched - each.length + 1)] ?? Infinity),
    );
    this.#searched = Math.max(this.#searched, text.length);
    if (name) this.#names.push({ place: text.length, name });
    return found.some(Number.isFinite) ? Math.min(...found) : undefined;
  }

  // How much of `text` no later stop string can cut off. The first `least` characters are safe.
  safeLength(text, least) {
    const starts = this.#views(text).flatMap((view) => {
      const first = [...view.places, least].findIndex((place) => place >= least);
      return this.#strings.map((each) => view.places[beginningOf(each, view.text, first)] ?? text.length);
    });
    return Math.min(...starts);
  }

  // The end of the output without special tokens, and again with their names. `places` has each character's offset.
  #views(text, name = "") {
    const searched = Math.min(this.#searched, text.length);
    const start = Math.max(0, searched - this.#longest);
    const viewWith = (earlier, last) => {
      const view = { text: "", places: [], searched: searched - start };
      let done = start;
      for (const each of [...earlier, { place: text.length, name: last }]) {
        view.text += text.slice(done, each.place) + each.name;
        while (done < each.place) view.places.push(done++);
        view.places.push(...Array(each.name.length).fill(each.place));
      }
      for (const each of earlier) view.searched += each.name.length;
      return view;
    };
    const earlier = this.#names.slice(-this.#longest).filter(({ place }) => place >= start && place <= text.length);
    return earlier.length || name ? [viewWith([], ""), viewWith(earlier, name)] : [viewWith([], "")];
  }
}
