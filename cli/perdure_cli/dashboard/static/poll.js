// Repeats a load while the tab is visible, one at a time, and less often if it is slow.

import { redraw } from "./dom.js";

const PERIOD_MS = 2000;
const LONGEST_PERIOD_MS = 30000;

/** Keeps a page up to date. A failed load is kept in `error` for the page, and polling goes on. */
export class Poll {
  /** Why the last load failed, if it did. */
  error = null;
  #load;
  #timer;
  #busy = false;
  #again = false;
  #stopped = new AbortController();

  constructor(load) {
    this.#load = load;
    document.addEventListener("visibilitychange", () => document.hidden || this.now(), {
      signal: this.#stopped.signal,
    });
    queueMicrotask(() => this.now());
  }

  async now() {
    clearTimeout(this.#timer);
    if (this.#stopped.signal.aborted) return;
    if (this.#busy) return void (this.#again = true);
    this.#busy = true;
    const began = performance.now();
    try {
      await this.#load();
      this.error = null;
    } catch (error) {
      this.error = error;
    }
    const pause = Math.min(Math.max(PERIOD_MS, 3 * (performance.now() - began)), LONGEST_PERIOD_MS);
    const again = this.#again;
    this.#busy = this.#again = false;
    this.#timer = setTimeout(() => (again || !document.hidden) && this.now(), again ? 0 : pause);
    redraw();
  }

  stop() {
    this.#stopped.abort();
  }
}
