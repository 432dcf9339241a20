// The page for someone on call: what has started and ended, and what has failed or stalled and why.

import { get } from "./api.js";
import { bulkButton } from "./bulk-buttons.js";
import { chartView } from "./chart.js";
import { h, redraw } from "./dom.js";
import { causeText } from "./filters.js";
import { clock, count, errorOf, moment, plural, words } from "./format.js";
import { ago, card, empty, prose } from "./parts.js";
import { Poll } from "./poll.js";
import { instanceUrl, listUrl, pageUrl, params } from "./router.js";
import { Seldom } from "./seldom.js";

const PERIODS = {
  "15m": "15 min",
  "1h": "1 hour",
  "6h": "6 hours",
  "24h": "24 hours",
  "168h": "7 days",
  "720h": "30 days",
};

const asked = () => ({ period: params().period || "1h", name: params().name });
const urlWith = (changes) => pageUrl("/overview", { ...asked(), ...changes });

/** Loads and draws the overview. `pages.js` keeps one for all visits. */
export class OverviewPage {
  title = "Overview";
  names = [];
  poll = null;
  #reading = new Seldom();
  #stats = null;
  #search = null;
  #readAt = 0;

  arrive() {
    this.#reading.reset();
    this.poll?.stop();
    this.poll = new Poll(() => this.#reading.run(() => this.#load(), location.search));
  }

  async #load() {
    const search = location.search;
    const stats = await get("stats", { ...asked(), payloadLimit: 300 });
    if (search !== location.search) return;
    [this.#stats, this.#search, this.#readAt] = [stats, search, Date.now()];
    this.names = [...new Set([...stats.failures, ...stats.stalls].map((group) => group.name))];
    redraw();
  }

  #refresh = () => {
    this.#reading.reset();
    this.poll.now();
  };

  view(overview) {
    const { period, name } = asked();
    const choice = ([value, label]) =>
      h(
        "a.chip",
        { key: value, href: urlWith({ period: value }), "aria-current": value === period },
        label,
      );
    return [
      h(
        ".overview-top",
        {},
        h("h1", {}, "Overview"),
        name && h("a.chip", { href: urlWith({ name: null }), title: "Remove" }, h("bdi", {}, name), " ×"),
        h("nav.periods", { "aria-label": "Period" }, Object.entries(PERIODS).map(choice)),
        h("small.grow", {}, this.#stats && `As of ${clock(this.#readAt)}`),
        h("button", { onclick: this.#refresh }, "Refresh"),
      ),
      overview?.workers === 0 &&
        h("p.advice", {}, h("strong", {}, "No worker is connected, "), "so workflows have to wait."),
      this.#body(),
    ];
  }

  #body() {
    const [stats, { error }] = [this.#stats, this.poll];
    const current = this.#search === location.search;
    if (error && !(error.outage && current))
      return h(".card", {}, empty("Cannot show the overview", error.message));
    if (!stats) return h(".card", {}, empty("Loading…"));
    const since = `since ${moment(Date.parse(stats.from))}`;
    const failures = [...stats.failures.map(this.#failure), ...stats.unreadFailures.map(unread)];
    const stalls = stats.stalls.map(this.#stall);
    return h(
      ".overview",
      { "aria-busy": !current },
      card("Starts and ends", {}, chartView(stats, asked().name)),
      groups("Failures", since, failures, stats.moreFailureGroups, "No workflow has failed."),
      groups("Stalls", "now", stalls, stats.moreStallGroups, "No workflow is stalled."),
    );
  }

  #failure = (group) =>
    line(group, "FAILED", causeText(group), this.#button("rerun", "Rerun", group), [
      ["failed ", ago(group.latest.endedAt)],
      group.count > 1 && [". The first failed ", ago(group.firstAt)],
    ]);

  #stall = (group) =>
    line(group, "STALLED", words(group.stallReason), this.#button("retry", "Retry", group), [
      group.latest && ["was created ", ago(group.latest.createdAt)],
    ]);

  #button = (action, verb, group) =>
    bulkButton(action, `${verb} ${count(group.count)}…`, () => group.filters, this.#refresh);
}

const groups = (title, scope, lines, more, none) =>
  h(
    "section.card.groups",
    { key: title, "aria-label": title },
    h("h2", {}, title, " ", h("span.muted", {}, scope)),
    lines.length ? h("ul", {}, lines) : h("p.muted", {}, none),
    more > 0 && h("p.muted", {}, `Not shown: ${plural(more, "smaller group")}.`),
  );

/** One workflow and one cause. The key leaves out the period's start, which moves. */
function line({ name, count: number, filters, latest }, status, cause, button, times) {
  return h(
    "li",
    { key: JSON.stringify([name, filters.cause, filters.stallReason]), "data-status": status },
    h(
      "a.group",
      { href: listUrl(filters) },
      h("span.number", {}, count(number)),
      " ",
      h("span.named", {}, h("strong", {}, name), " ", h("span.cause", {}, cause)),
    ),
    latest?.failureMessage &&
      h(
        "p.message.muted",
        { title: latest.failureMessage },
        status === "STALLED" ? prose(latest.failureMessage) : errorOf(latest),
      ),
    latest &&
      h(
        "small.times",
        {},
        number > 1 && "The latest, ",
        h("a.id", { href: instanceUrl(latest.id) }, latest.id),
        number > 1 ? ", " : " ",
        times,
        ".",
      ),
    button,
  );
}

const unread = (group) =>
  line(group, null, "Earlier failures that are not grouped yet. This lists all its failures.");
