// What a workflow waits for, since when, its last error, and what to do about it.

import { h } from "./dom.js";
import { count, duration, percent, relative } from "./format.js";
import { ago, prose } from "./parts.js";
import { failureView } from "./payload.js";
import { pageUrl } from "./router.js";
import { childLink } from "./step-row.js";

const SHOWN_WAITS = 3;
const KINDS = { absent_app: "absent app", max_running: "maxRunning", earlier_event: "earlier wait" };
const POLICIES = { limit: "this limit", rate: "this rate", max_running: "this maxRunning" };
/** These do not end by themselves. */
const TROUBLE = ["store", "scheduler", "worker", "absent_app", "blob", "stall"];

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

/** The policies of an activity, and what has become of its deliveries. */
export const deliveryFacts = ({ timeoutSeconds, lostDeliveries, maxDeliveries, priority }) =>
  [
    timeoutSeconds && `timeout ${duration(timeoutSeconds * 1000)}`,
    lostDeliveries > 0 && `${count(lostDeliveries)} of ${count(maxDeliveries)} deliveries lost`,
    priority && `priority ${priority}`,
  ].filter(Boolean);

function waitView(wait, { appId, raise, resolve }) {
  const timesOut = wait.kind === "event" || (wait.kind === "activity" && wait.timeoutSeconds);
  const policy = POLICIES[wait.kind] ?? (wait.priority && "the priorities");
  const isActivity = Number.isInteger(wait.task);
  const times = [
    wait.since && `for ${duration(Date.now() - Date.parse(wait.since))}`,
    wait.until && `${timesOut ? "times out" : "due"} ${relative(Date.parse(wait.until))}`,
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
        isActivity && wait.times === 1 && h("span.muted", {}, `event ${wait.task}`),
        deliveryFacts(wait).map((text) => h("span.tag", {}, text)),
        wait.kind === "child" && childLink(wait, appId),
        wait.appId && wait.appId !== appId && h("span.tag", {}, wait.appId),
        h(
          "span.muted",
          { title: `Since ${wait.since}${wait.until ? `, until ${wait.until}` : ""}` },
          times.filter(Boolean).join(", "),
        ),
      ),
      h(
        "p",
        {},
        [prose(wait.detail), " ", remedy(wait.remedy), " "],
        policy && h("a", { href: pageUrl("/limits") }, `See ${policy}`),
      ),
    ),
    // Each of several activities has its button on the timeline.
    isActivity &&
      wait.times === 1 &&
      h("button", { onclick: () => resolve(wait), "aria-label": `Resolve ${wait.name}` }, "Resolve"),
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

export function explanationView(explanation, context) {
  const { instance } = context;
  const { headline, moreWaits, lastError, history } = explanation;
  const waits = grouped([...explanation.waits, ...(explanation.unawaited ?? [])], moreWaits > 0);
  const list = (some) =>
    h(
      "ul.waits",
      {},
      some.map((wait) => waitView(wait, context)),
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
