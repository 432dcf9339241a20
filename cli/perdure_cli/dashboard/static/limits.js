// How full each limit is across the app's replicas, with a link to what waits behind it.

import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { card } from "./parts.js";
import { pageUrl } from "./router.js";

const everything = (kind) => (kind === "workflow" ? "All workflows" : "All activities");

// Each of these gives one sort of entry a title, a note, a figure, and how full it is.
const SORTS = {
  limits: (limit) => ({
    heading: "Concurrency limits",
    title: limit.name || everything(limit.kind),
    note: [
      limit.name && `${limit.kind}, `,
      limit.scope === "app" ? "per app" : `${count(limit.configured)} per sidecar`,
    ],
    figure: `${count(limit.inFlight)} / ${count(limit.effective)}`,
    hint: `Configured: ${limit.configured}`,
    use: limit.effective ? limit.inFlight / limit.effective : 0,
    hasRoom: limit.full === false,
  }),
  rateLimits: (rate) => ({
    heading: "Rate limits",
    title: rate.name,
    note: rate.kind,
    figure: `${count(rate.count)} per ${duration(rate.perSeconds * 1000)}`,
  }),
  maxRunning: (limit) => ({
    heading: "Running workflows",
    title: limit.name,
    note: "maxRunning",
    figure: `${limit.running === null ? "?" : count(limit.running)} / ${count(limit.limit)}`,
    use: limit.running / limit.limit,
  }),
  priorities: (queue) => ({
    heading: "Priorities",
    title: `Priority ${queue.priority}`,
    note: queue.kind,
  }),
};

/** Every entry of a reply of the `limits` route, ready to be drawn. */
export const queuesIn = (reply) =>
  Object.entries(SORTS).flatMap(([sort, describe]) =>
    (reply?.[sort] ?? []).map((entry) => ({ ...entry, ...describe(entry) })),
  );

function waitingView({ key, waiting, oldestWaitSeconds, hasRoom }) {
  if (waiting === null) return "The replica that counts them has not reported";
  if (!waiting) return "Nothing waiting";
  const text = hasRoom
    ? `${count(waiting)} waiting, although it has room`
    : `${count(waiting)} waiting, the oldest for ${duration(oldestWaitSeconds * 1000)}`;
  // A sidecar of an older release gives no key.
  return key ? h("a", { href: pageUrl("/limits", { behind: key }) }, text) : text;
}

const queueView = (queue) =>
  h(
    "li",
    { key: queue.key, class: queue.waiting && !queue.hasRoom ? "queued" : "" },
    h(
      ".line",
      {},
      h("strong.clip", { title: queue.title }, queue.title),
      h("span.muted.grow", {}, queue.note),
      h("span", { title: queue.hint }, queue.figure),
    ),
    "use" in queue &&
      h(".meter", {}, h("span", { style: `width:${Math.min(queue.use, 1) * 100}%` })),
    h("small", {}, waitingView(queue)),
  );

/** Says which replicas the figures leave out. */
export const unansweredView = (reply) =>
  (reply?.unanswered ?? []).map(({ address, problem }) =>
    h(
      "p.advice",
      { key: `unanswered ${address}` },
      h("strong", {}, `The figures leave out ${address ? `the replica at ${address}` : "replicas"}.`),
      ` ${problem}`,
    ),
  );

/** One card for each sort of entry. */
export const limitCards = (queues) =>
  [...Map.groupBy(queues, (queue) => queue.heading)].map(([heading, alike]) =>
    card(heading, { class: "limits" }, h("ul", {}, alike.map(queueView))),
  );
