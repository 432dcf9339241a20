// What a workflow waits for, since when, its last error, and what to do about it.

import { h } from "./dom.js";
import { count, duration, percent, relative } from "./format.js";
import { ago, prose } from "./parts.js";
import { failureView } from "./payload.js";
import { childLink } from "./step-row.js";

const SHOWN_WAITS = 3;
const KINDS = { absent_app: "absent app", max_running: "maxRunning" };
/** These do not end by themselves. */
const TROUBLE = ["worker", "absent_app", "blob", "stall"];

const remedy = (text) => h("span.remedy", {}, prose(text));

/** A fan-out's waits differ only in their times. The first of them, the oldest, stands for all. */
function grouped(waits, orMore) {
  const groups = new Map();
  for (const wait of waits) {
    const key = JSON.stringify([wait.kind, wait.name, wait.detail, wait.appId, wait.instanceId]);
    groups.has(key) ? (groups.get(key).times += 1) : groups.set(key, { ...wait, times: 1, orMore });
  }
  return [...groups.values()];
}

function waitView(wait, appId, raise) {
  const times = [
    wait.since && `for ${duration(Date.now() - Date.parse(wait.since))}`,
    wait.until &&
      `${wait.kind === "event" ? "times out" : "due"} ${relative(Date.parse(wait.until))}`,
  ];
  return h(
    "li",
    {},
    h("span.kind", { "data-kind": wait.kind }, KINDS[wait.kind] ?? wait.kind),
    h(
      ".grow",
      {},
      h(
        ".line",
        {},
        wait.name && h("strong", {}, wait.name),
        wait.times > 1 && h("span.tag", {}, `×${wait.times}${wait.orMore ? "+" : ""}`),
        wait.kind === "child" && childLink(wait, appId),
        wait.appId && wait.appId !== appId && h("span.tag", {}, wait.appId),
        h(
          "span.muted",
          { title: `Since ${wait.since}${wait.until ? `, until ${wait.until}` : ""}` },
          times.filter(Boolean).join(", "),
        ),
      ),
      h("p", {}, prose(wait.detail), " ", remedy(wait.remedy)),
    ),
    wait.kind === "event" &&
      h(
        "button",
        { onclick: () => raise(wait.name), "aria-label": `Raise ${wait.name || "the event"}` },
        "Raise it",
      ),
  );
}

const note = (label, kind, ...text) =>
  h(".note", { key: label }, h("span.kind", { "data-kind": kind }, label), h("p.grow", {}, text));

const lastErrorView = ({ type, message, source, at }) =>
  note(
    "last error",
    "error",
    h("strong", {}, type),
    " ",
    message,
    h("span.muted", {}, ` · ${source}`, at && [", ", ago(at)]),
  );

export function explanationView(instance, explanation, appId, raise) {
  const { headline, moreWaits, lastError, history } = explanation;
  const waits = grouped(explanation.waits, moreWaits > 0);
  const list = (some) =>
    h(
      "ul.waits",
      {},
      some.map((wait) => waitView(wait, appId, raise)),
    );
  const rest = waits.slice(SHOWN_WAITS);
  const stalled = instance.status === "STALLED";
  // A stall is reported as a failure too, in the words that its wait already has.
  const failure = !stalled && instance.failure;
  const troubled = waits.some((wait) => TROUBLE.includes(wait.kind));
  return h(
    "section.card.explanation",
    { "aria-label": "Explanation", "data-status": troubled ? "STALLED" : instance.status },
    h("h2", {}, prose(headline)),
    waits.length > 0 && list(waits.slice(0, SHOWN_WAITS)),
    rest.length > 0 && h("details", {}, h("summary", {}, `${count(rest.length)} more`), list(rest)),
    moreWaits > 0 && h("small", {}, `Another ${count(moreWaits)} are on the timeline only.`),
    failure ? failureView(failure, { folded: true }) : lastError && lastErrorView(lastError),
    history.remedy &&
      !stalled &&
      note(
        "history",
        "history",
        h("strong", {}, `${percent(history.ratio)} of its limit. `),
        remedy(history.remedy),
      ),
  );
}
