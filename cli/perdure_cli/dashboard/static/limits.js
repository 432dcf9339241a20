// How full each concurrency limit is, and what queues behind it.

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

export const limitsView = (overview) =>
  overview?.limits.length > 0 &&
  h(
    "section.card.limits",
    { "aria-label": "Concurrency limits" },
    h("h2", {}, "Concurrency limits ", h("span.muted", {}, "as this sidecar uses them")),
    h("ul", {}, overview.limits.map(limitView)),
  );
