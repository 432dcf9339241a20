// The front page: counts, limits, and one page of the workflows that match the filters.

import { get } from "./api.js";
import { bulkButton } from "./bulk-buttons.js";
import { h, redraw } from "./dom.js";
import {
  apiFilters,
  countsView,
  currentFilters,
  filterForm,
  isFiltered,
  sortOf,
  urlWith,
} from "./filters.js";
import { duration, errorOf, plural, words } from "./format.js";
import { inline } from "./json.js";
import { limitCards, queuesIn, unansweredView } from "./limits.js";
import { FINISHED, ago, empty, select, statusPill } from "./parts.js";
import { Poll } from "./poll.js";
import { go, instanceUrl, listUrl, params } from "./router.js";
import { Seldom } from "./seldom.js";

const PAGE_ROWS = 50;
const MOST_NAMES = 200;
const COLUMNS = ["Status", "Instance ID", "Workflow", "Detail", "Created", "Ended", "Duration"];
const ORDERS = { created: "Last created first", ended: "Last ended first (finished only)" };
const BULK = { retry: "Retry", rerun: "Rerun", terminate: "Terminate", purge: "Purge" };

const subjectOfTotal = () => JSON.stringify(currentFilters());

function rowView(row) {
  // A sidecar of the first release gives no `endedAt`.
  const endedAt = FINISHED.includes(row.status) && (row.endedAt ?? row.updatedAt);
  const end = endedAt ? Date.parse(endedAt) : Date.now();
  const note = errorOf(row) ?? (row.customStatus && inline(row.customStatus));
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
    h("td", { "data-label": "Created" }, ago(row.createdAt)),
    h("td", { "data-label": "Ended" }, endedAt && ago(endedAt)),
    h("td", {}, duration(end - Date.parse(row.createdAt))),
  );
}

/** Loads and draws the list of workflows. `main.js` keeps one for all visits. */
export class ListPage {
  title = "Workflows";
  names = [];
  poll = null;
  #counts = null;
  #total = null;
  #counting = new Seldom();
  #totalling = new Seldom();
  #searching = new Seldom();
  #page = null;
  #rows = [];
  #search = null;
  #justArrived = true;

  /** The page outlives a visit, so that going back finds the same rows and scroll position. */
  arrive() {
    this.#justArrived = true;
    this.#searching.reset();
    this.poll?.stop();
    this.poll = new Poll(() => this.#load());
  }

  async #load() {
    const counts = this.#counting.run(async () => {
      this.#counts = await get("counts");
      redraw();
    });
    // A search by cause goes through the failures one by one.
    const page = params().cause
      ? this.#searching.run(() => this.#loadPage(), location.search)
      : this.#loadPage();
    await Promise.all([counts, page.then(() => this.#loadTotal())]);
  }

  /** A list that fits on one page is its own total, and the counts have that of a whole list. */
  async #loadTotal() {
    const [filters, subject] = [currentFilters(), subjectOfTotal()];
    if (!filters.cause && (this.#isWhole() || subject === "{}")) return;
    if (!this.#knownTotal()) this.#totalling.reset();
    await this.#totalling.run(async () => {
      const counted = await get("total", apiFilters(filters)).catch((error) => {
        if (error.status !== 501) throw error;
        return { total: this.#page.instances.length, exact: false }; // It is of the first release.
      });
      if (subject === subjectOfTotal()) this.#total = { subject, ...counted };
    }, subject);
  }

  #isWhole = () => this.#search === location.search && !this.#page.next && !params().cursor;

  #afterBulk = () => {
    for (const each of [this.#counting, this.#totalling, this.#searching]) each.reset();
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
    // What waits at a priority mostly waits behind a limit too, and the rows need the room.
    const queues = queuesIn(overview).filter((queue) => !queue.priority);
    return [
      h("h1.unseen", {}, "Workflows"),
      overview?.workers === 0 &&
        h(
          "p.advice",
          {},
          h("strong", {}, "No worker is connected to this app. "),
          "Workflows wait until the app starts its workflow runtime.",
        ),
      countsView(this.#counts),
      unansweredView(overview),
      queues.length > 0 && h(".columns", {}, limitCards(queues)),
      h(
        "section.card.list",
        { "aria-label": "Workflows" },
        h(".toolbar", {}, filterForm(this.names, this.#knownTotal()?.cause)),
        this.#table(),
      ),
    ];
  }

  #heldNote() {
    const ids = (rows) => JSON.stringify(rows.map((row) => row.id));
    const behind = this.#page && ids(this.#rows) !== ids(this.#page.instances);
    return behind && h("span.held.muted", {}, "Paused while you are on the rows");
  }

  /** The total, what can be done to all of it, and the order. */
  #summary() {
    const total = this.#totalNumber();
    const atLeast = !this.#isWhole() && this.#knownTotal()?.exact === false ? "At least " : "";
    const verb = isFiltered() ? (total === 1 ? " matches" : " match") : "";
    const onchange = ({ target }) => go(urlWith({ sort: target.value }), { replace: true });
    const filters = () => apiFilters(currentFilters());
    return h(
      ".toolbar.summary",
      {},
      h("strong.total", {}, total ? atLeast + plural(total, "workflow") + verb : "Counting…"),
      h("span.grow", {}, this.#heldNote()),
      isFiltered() &&
        !this.poll.error &&
        this.#search === location.search &&
        h(
          ".actions",
          {},
          Object.entries(BULK).map(([action, label]) =>
            bulkButton(action, `${label} matching`, filters, this.#afterBulk),
          ),
        ),
      select({ "aria-label": "Order", value: sortOf(currentFilters()), onchange }, ORDERS),
    );
  }

  #knownTotal = () => (this.#total?.subject === subjectOfTotal() ? this.#total : null);

  #totalNumber() {
    if (this.#isWhole()) return this.#page.instances.length;
    if (subjectOfTotal() !== "{}") return this.#knownTotal()?.total;
    return Object.values(this.#counts?.byStatus ?? {}).reduce((sum, number) => sum + number, 0);
  }

  #table() {
    const { error } = this.poll;
    const current = this.#search === location.search;
    if (error && !(error.outage && current)) return empty("Cannot list workflows", error.message);
    if (!this.#page) return empty("Loading…");
    if (!this.#rows.length && this.#page.next) {
      const further = "None of the failures that were read has this cause. Older looks further back.";
      return [empty("No match so far", further), this.#pager()];
    }
    if (!this.#rows.length) {
      return Object.keys(params()).some((name) => name !== "app")
        ? empty(
            "No workflow matches",
            "A name must match in full, and an ID from its first character. ",
            h("a", { href: listUrl() }, "Show all workflows"),
          )
        : empty("No workflows yet", "Schedule one from your app, or with Start workflow above.");
    }
    const sorted = (name) => name.toLowerCase() === sortOf(currentFilters()) && "descending";
    return [
      this.#summary(),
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
              COLUMNS.map((name) => h("th", { scope: "col", "aria-sort": sorted(name) || null }, name)),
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
      h("span.muted.grow", {}, `${this.#rows.length} on this page`),
      turn(cursor && !trail.length ? "Newest" : "Newer", trail.at(-1), trail.slice(0, -1), cursor),
      turn("Older", this.#page.next, [...trail, cursor], this.#page.next),
    );
  }
}
