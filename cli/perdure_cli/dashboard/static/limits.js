// How full each concurrency limit is, and what queues behind it, behind each rate and by priority.

import { h } from "./dom.js";
import { count, duration } from "./format.js";

function limitView(limit) {
  const everything = limit.kind === "workflow" ? "All workflows" : "All activities";
  const use = limit.effective ? Math.min(limit.inFlight / limit.effective, 1) : 0;
  // Other sidecars may fill an app's limit, but this one alone fills its own.
  const elsewhere = limit.scope === "sidecar" && use < 1;
  const queue = elsewhere
    ? "waiting for something else"
    : `waiting, the oldest for ${duration(limit.oldestWaitSeconds * 1000)}`;
  return h(
    "li",
    {
      key: `${limit.kind} ${limit.scope} ${limit.name}`,
      class: limit.waiting && !elsewhere ? "queued" : "",
    },
    h(
      ".line",
      {},
      h("strong.clip", {}, limit.name || everything),
      h("span.muted.grow", {}, limit.name && `${limit.kind}, `, `per ${limit.scope}`),
      h(
        "span",
        { title: `Configured: ${limit.configured}` },
        `${count(limit.inFlight)} / ${count(limit.effective)}`,
      ),
    ),
    h(".meter", {}, h("span", { style: `width:${use * 100}%` })),
    h("small", {}, limit.waiting ? `${count(limit.waiting)} ${queue}` : "Nothing waiting"),
  );
}

function queueView(title, figure, queue) {
  const oldest = duration(queue.oldestWaitSeconds * 1000);
  return h(
    "li",
    { key: `${queue.kind} ${title}`, class: queue.waiting ? "queued" : "" },
    h(
      ".line",
      {},
      h("strong.clip", {}, title),
      h("span.muted.grow", {}, queue.kind),
      h("span", {}, figure),
    ),
    h(
      "small",
      {},
      queue.waiting ? `${count(queue.waiting)} waiting, the oldest for ${oldest}` : "Nothing waiting",
    ),
  );
}

const rateView = (rate) =>
  queueView(rate.name, `${count(rate.count)} per ${duration(rate.perSeconds * 1000)}`, rate);

const priorityView = (queue) => queueView(`Priority ${queue.priority}`, "", queue);

const card = (title, items = []) =>
  items.length > 0 &&
  h(
    "section.card.limits",
    { key: title, "aria-label": title },
    h("h2", {}, `${title} `, h("span.muted", {}, "as this sidecar uses them")),
    h("ul", {}, items),
  );

export const limitsView = (overview) => [
  card("Concurrency limits", overview?.limits.map(limitView)),
  card("Rate limits", overview?.rateLimits?.map(rateView)),
  card("Priorities", overview?.priorities?.filter((queue) => queue.waiting).map(priorityView)),
];
