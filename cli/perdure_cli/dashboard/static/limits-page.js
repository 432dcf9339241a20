// The app's limits and workers across its replicas, or the work that waits behind one limit.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { grid } from "./grid.js";
import { limitCards, queuesIn, unansweredView } from "./limits.js";
import { card, empty, heading } from "./parts.js";
import { Poll } from "./poll.js";
import { instanceUrl, pageUrl } from "./router.js";

function workerView(worker) {
  const lacks = (what, names) =>
    names.length > 0 &&
    h(
      "p.trouble",
      {},
      `Has no ${what} `,
      names.map((name) => [h("code", {}, name), " "]),
    );
  return h(
    "div",
    { key: worker.id },
    h("span.name", {}, worker.userAgent || "An unknown SDK"),
    h(
      "span.muted",
      {},
      ` has ${plural(worker.turns, "turn")} and ${plural(worker.activities, "activity", "activities")}`,
    ),
    !worker.answering && h("p.trouble", {}, "It is connected, but not answering."),
    lacks("workflow", worker.lacksWorkflows),
    lacks("activity", worker.lacksActivities),
  );
}

const REPLICAS = {
  Replica: ({ address }) => (address ? h("span.id", {}, address) : "This sidecar"),
  Version: ({ version }) => version,
  Shards: ({ shards }) => count(shards),
  Workers: ({ workers }) =>
    workers.length ? workers.map(workerView) : h("p.trouble", {}, "None is connected."),
};

const WORKFLOW = { Workflow: ({ id }) => h("a.id", { href: instanceUrl(id) }, id) };
const ACTIVITY = { Activity: ({ activity }) => h("span.name", {}, activity) };
const WAITED = { Waiting: ({ waitSeconds }) => duration(waitSeconds * 1000) };

/** Loads and draws `/limits`. With `behind`, a limit's key, it lists what waits there. */
export class LimitsPage {
  poll = new Poll(async () => (this.#reply = await get("limits", { behind: this.id })));
  #reply = null;

  constructor({ behind }) {
    this.id = behind || undefined;
    this.title = behind ? "Waiting behind a limit" : "Limits and workers";
  }

  view() {
    const { error } = this.poll;
    const back = this.id && h("a", { href: pageUrl("/limits") }, "Limits");
    if (error && !(error.outage && this.#reply))
      return [heading(this.title, back), empty("Cannot show limits", error.message)];
    if (!this.#reply) return [heading(this.title, back), empty("Loading…")];
    return [heading(this.title, back), this.id ? this.#waiting() : this.#everything()];
  }

  #everything() {
    const { replicas, workers } = this.#reply;
    return [
      unansweredView(this.#reply),
      limitCards(queuesIn(this.#reply).filter((queue) => queue.waiting || !queue.priority)),
      !queuesIn(this.#reply).length &&
        card("Limits", {}, h("p.muted", {}, "The app's Configuration sets no limit or rate.")),
      card(
        "Workers",
        {},
        h("p.muted", {}, `${plural(workers, "worker")} on ${plural(replicas.length, "replica")}`),
        grid("Replicas", REPLICAS, replicas, ({ address }) => address),
      ),
    ];
  }

  #waiting() {
    const { waiters } = this.#reply;
    const queue = queuesIn(this.#reply).find(({ key }) => key === this.id);
    const columns = { ...WORKFLOW, ...(queue.kind === "activity" && ACTIVITY), ...WAITED };
    return [
      unansweredView(this.#reply),
      limitCards([{ ...queue, key: null }]),
      waiters.length > 0 &&
        card(
          waiters.length < queue.waiting ? `The oldest ${count(waiters.length)}` : "Oldest first",
          {},
          grid("Waiting", columns, waiters, ({ id }) => id),
        ),
    ];
  }
}
