// A copy of one execution's history, which grows by fetching only what is new.

import { get } from "./api.js";

const PAGE_EVENTS = 5000;
const PREVIEW_BYTES = 120;

/** The instance page's copy of a history. It starts again if the execution changes. */
export class History {
  /** Replaced, never changed, so that views can tell when it has changed. */
  events = [];
  executionId = null;

  constructor(id) {
    this.id = id;
  }

  /** Calls `progress` after each page. */
  async catchUp(progress) {
    for (;;) {
      // One event overlaps, to show that what we hold is still how the history begins.
      const last = this.events.at(-1);
      const page = await get("history", {
        id: this.id,
        from: last?.position ?? 0,
        limit: PAGE_EVENTS,
        payloadLimit: PREVIEW_BYTES,
      });
      const [first] = page.events;
      if (
        last &&
        (page.executionId !== this.executionId || first?.type !== last.type || first.at !== last.at)
      ) {
        this.events = [];
        continue;
      }
      const news = page.events.slice(last ? 1 : 0);
      this.executionId = page.executionId;
      if (news.length) this.events = this.events.concat(news);
      progress();
      if (!news.length || this.events.length >= page.total) return;
    }
  }

  /** More of an event's payload than the preview has. A limit of 0 gives all of it. */
  async payloadOf(event, payloadLimit) {
    const page = await get("history", {
      id: this.id,
      from: event.position,
      limit: 1,
      payloadLimit,
    });
    if (page.executionId !== this.executionId || page.events[0]?.at !== event.at)
      throw new Error("The history has been replaced.");
    return page.events[0].payload;
  }
}
