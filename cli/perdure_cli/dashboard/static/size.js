// How near a history is to its limit, and what fills it.

import { h } from "./dom.js";
import { bytes, count, percent, plural } from "./format.js";
import { card, prose } from "./parts.js";

const SHOWN_CONTRIBUTORS = 6;

function gauge({ ratio, suggestRatio, warnRatio, stallRatio }) {
  const tiers = [
    ["suggest", suggestRatio],
    ["warn", warnRatio],
    ["stall", stallRatio],
  ].filter(([, at]) => at > 0);
  const reached = tiers.findLast(([, at]) => ratio >= at)?.[0] ?? "none";
  return h(
    ".gauge",
    {
      role: "meter",
      "aria-label": "Share of the limit",
      "aria-valuenow": Math.round(ratio * 100),
      "data-tier": reached,
    },
    h(".meter", {}, h("span", { style: `width:${Math.min(ratio, 1) * 100}%` })),
    tiers.map(([name, at]) =>
      h("span.tier", { style: `right:${(1 - at) * 100}%`, title: `At ${percent(at)}` }, name),
    ),
  );
}

const contributor = ({ label, bytes: size, share, count: events }) =>
  h(
    "li",
    { key: label, style: `--share:${share * 100}%` },
    h("span.clip", { title: label }, label),
    h("span.muted.grow", {}, `×${count(events)}`),
    h("span", {}, bytes(size)),
    h("span.share.muted", {}, percent(share)),
  );

export const sizeView = (size) =>
  card(
    "History size",
    { class: "size" },
    h(
      "p.line",
      {},
      h("strong", {}, bytes(size.storedBytes)),
      h(
        "span.muted.grow",
        {},
        `in ${plural(size.events, "event")}`,
        size.restoredBytes > size.storedBytes &&
          `, ${bytes(size.restoredBytes)} with offloaded payloads`,
      ),
      h(
        "span",
        {},
        size.limitBytes ? `${percent(size.ratio)} of ${bytes(size.limitBytes)}` : "No limit",
      ),
    ),
    size.limitBytes > 0 && gauge(size),
    size.remedy && h("p.remedy", {}, prose(size.remedy)),
    h(
      "ul.contributors",
      { "aria-label": "Contributors" },
      size.contributors.slice(0, SHOWN_CONTRIBUTORS).map(contributor),
    ),
  );
