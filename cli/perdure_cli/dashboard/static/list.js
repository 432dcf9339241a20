// The front page: counts, limits, and one page of the workflows that match the filters.

import { get } from "./api.js";
import { bulk, statusesFor } from "./bulk.js";
import { h, redraw } from "./dom.js";
import { apiFilters, countsView, currentFilters, filterForm } from "./filters.js";
import { duration, plural, words } from "./format.js";
import { inline } from "./json.js";
import { limitsView } from "./limits.js";
import { FINISHED, ago, empty, statusPill } from "./parts.js";
import { Poll } from "./poll.js";
import { go, instanceUrl, listUrl, params } from "./router.js";

const PAGE_ROWS = 50;
const MOST_NAMES = 200;
/** Counting reads every instance, so the next count waits this many times its duration. */
const COUNTS_REST = 50;
const LONGEST_COUNTS_REST_MS = 300000;
const COLUMNS = ["Status", "Instance ID", "Workflow", "Detail", "Created", "Duration"];

function rowView(row) {
  const end = FINISHED.includes(row.status) ? Date.parse(row.updatedAt) : Date.now();
  const note = row.failureMessage ?? (row.customStatus && inline(row.customStatus));
  return h(
    "tr",
    { key: row.id },
    h("td", {}, statusPill(row.status)),
    h("td", {}, h("a.id", { href: instanceUrl(row.id), title: row.id }, row.id)),
    h(
      "td",
      {},
      h(
        "a.plain",
        {
          href: listUrl({ ...currentFilters(), name: row.name }),
          title: "Show only this workflow",
          tabindex: -1,
        },
        row.name,
      ),
      row.parentId &&
        h(
          "a.tag",
          { href: instanceUrl(row.parentId), title: `Child of ${row.parentId}`, tabindex: -1 },
          "child",
        ),
    ),
    h(
      "td.muted",
      { title: note },
      row.stallReason ? h("span.stall", {}, words(row.stallReason)) : note,
    ),
    h("td", {}, ago(row.createdAt)),
    h("td", {}, duration(end - Date.parse(row.createdAt))),
  );
}

/** Loads and draws the list of workflows. `main.js` keeps one for all visits. */
export class ListPage {
  title = "Workflows";
  names = [];
  poll = null;
  #counts = null;
  #countsDueAt = 0;
  #page = null;
  #rows = [];
  #search = null;
  #justArrived = true;

  /** The page outlives a visit, so that going back finds the same rows and scroll position. */
  arrive() {
    this.#justArrived = true;
    this.poll?.stop();
    this.poll = new Poll(() => Promise.all([this.#loadPage(), this.#loadCounts()]));
  }

  async #loadCounts() {
    const began = performance.now();
    if (began < this.#countsDueAt) return;
    this.#countsDueAt = Infinity;
    let rest = 0;
    try {
      this.#counts = await get("counts");
      rest = Math.min(COUNTS_REST * (performance.now() - began), LONGEST_COUNTS_REST_MS);
    } finally {
      this.#countsDueAt = performance.now() + rest;
    }
    redraw();
  }

  #afterBulk = () => {
    this.#countsDueAt = 0;
    this.poll.now();
  };

  async #loadPage() {
    const search = location.search;
    const query = {
      ...apiFilters(currentFilters()),
      cursor: params().cursor,
      limit: PAGE_ROWS,
      payloadLimit: 200,
    };
    const page = await get("instances", query);
    if (search !== location.search) return;
    // Rows must not move from under the pointer or the keyboard.
    const held = !this.#justArrived && document.querySelector("tbody:hover, tbody :focus-visible");
    this.#justArrived = false;
    const latest = new Map(page.instances.map((row) => [row.id, row]));
    this.#rows = held ? this.#rows.map((row) => latest.get(row.id) ?? row) : page.instances;
    this.#page = page;
    this.#search = search;
    this.names = [...new Set([...page.instances.map((row) => row.name), ...this.names])]
      .slice(0, MOST_NAMES)
      .sort();
    redraw();
  }

  view(overview) {
    return [
      h("h1.unseen", {}, "Workflows"),
      overview?.workers === 0 &&
        h(
          "p.advice",
          {},
          h("strong", {}, "No worker is connected to this sidecar. "),
          "Unless another replica has one, workflows wait until the app starts its workflow runtime.",
        ),
      countsView(this.#counts),
      limitsView(overview),
      h(
        "section.card.list",
        { "aria-label": "Workflows" },
        h(".toolbar", {}, filterForm(this.names), this.#heldNote(), this.#bulkButtons()),
        this.#table(),
      ),
    ];
  }

  #heldNote() {
    const ids = (rows) => JSON.stringify(rows.map((row) => row.id));
    const behind = this.#page && ids(this.#rows) !== ids(this.#page.instances);
    return behind && h("span.held.muted", {}, "Paused while you are on the rows");
  }

  #bulkButtons() {
    const filters = currentFilters();
    const button = (action, label) =>
      statusesFor(action, filters).length > 0 &&
      h(
        "button.risky",
        { key: action, onclick: () => bulk(action, apiFilters(filters), this.#afterBulk) },
        label,
      );
    const offered = Object.keys(filters).length > 0 && this.#rows.length > 0 && !this.poll.error;
    return (
      offered &&
      h(
        ".actions",
        {},
        button("retry", "Retry matching"),
        button("rerun", "Rerun matching"),
        button("terminate", "Terminate matching"),
        button("purge", "Purge matching"),
      )
    );
  }

  #table() {
    const { error } = this.poll;
    const current = this.#search === location.search;
    if (error && !(error.outage && current)) return empty("Cannot list workflows", error.message);
    if (!this.#page) return empty("Loading…");
    if (!this.#rows.length) {
      return Object.keys(params()).some((name) => name !== "app")
        ? empty(
            "No workflow matches",
            "A name must match in full, and an ID from its first character. ",
            h("a", { href: listUrl() }, "Show all workflows"),
          )
        : empty("No workflows yet", "Schedule one from your app, or with Start workflow above.");
    }
    return [
      h(
        ".scroll",
        { "aria-busy": !current },
        h(
          "table",
          {},
          h(
            "thead",
            {},
            h(
              "tr",
              {},
              COLUMNS.map((name) => h("th", { scope: "col" }, name)),
            ),
          ),
          h("tbody", {}, this.#rows.map(rowView)),
        ),
      ),
      this.#pager(),
    ];
  }

  #pager() {
    const { cursor = "" } = params();
    const trail = history.state?.trail ?? [];
    const turn = (label, to, nextTrail, enabled) => {
      const onclick = () =>
        this.#search === location.search &&
        go(listUrl({ ...currentFilters(), cursor: to }), { state: { trail: nextTrail } });
      return h("button", { onclick, disabled: !enabled }, label);
    };
    return h(
      "nav.pager",
      { "aria-label": "Pages" },
      h("span.muted.grow", {}, `${plural(this.#rows.length, "workflow")}, newest first`),
      turn(cursor && !trail.length ? "Newest" : "Newer", trail.at(-1), trail.slice(0, -1), cursor),
      turn("Older", this.#page.next, [...trail, cursor], this.#page.next),
    );
  }
}
