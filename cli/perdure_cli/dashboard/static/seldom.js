// Keeps a costly read, such as a count, from slowing the workflows that the sidecar runs.

/** The next read waits this many times as long as the last one took. */
const REST = 100;
const LONGEST_REST_MS = 300000;

/** A page calls `run` at every poll, and it reads only once it has rested. */
export class Seldom {
  #dueAt = 0;
  #subject;

  /** A new `subject`, such as other filters, is read at once. */
  async run(read, subject) {
    const began = performance.now();
    if (began < this.#dueAt && subject === this.#subject) return;
    [this.#dueAt, this.#subject] = [Infinity, subject];
    let rest = 0;
    try {
      await read();
      rest = Math.min(REST * (performance.now() - began), LONGEST_REST_MS);
    } finally {
      if (subject === this.#subject) this.#dueAt = performance.now() + rest;
    }
  }

  reset() {
    this.#dueAt = 0;
  }
}
