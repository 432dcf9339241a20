// What a workflow waits for, since when, its last error, and what to do about it.

import { h } from "./dom.js";
import { count, duration, relative } from "./format.js";
import { ago, prose } from "./parts.js";
import { failureView } from "./payload.js";
import { instanceUrl } from "./router.js";

const SHOWN_WAITS = 3;
const KINDS = { absent_app: "absent app" };
/** These do not end by themselves. */
const TROUBLE = ["worker", "absent_app", "blob", "stall"];

function waitView(wait, appId, raise) {
  const linked = wait.instanceId && wait.kind === "child" && (!wait.appId || wait.appId === appId);
  const times = [
    wait.since && `for ${duration(Date.now() - Date.parse(wait.since))}`,
    wait.until && `${wait.kind === "event" ? "times out" : "due"} ${relative(Date.parse(wait.until))}`,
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
        linked && h("a.id", { href: instanceUrl(wait.instanceId) }, wait.instanceId),
        wait.appId && wait.appId !== appId && h("span.tag", {}, wait.appId),
        h("span.muted", { title: `Since ${wait.since}${wait.until ? `, until ${wait.until}` : ""}` }, times.filter(Boolean).join(", ")),
      ),
      wait.detail && h("p", {}, prose(wait.detail)),
      wait.remedy && h("p.remedy", {}, prose(wait.remedy)),
    ),
    wait.kind === "event" && h("button", { onclick: () => raise(wait.name), "aria-label": `Raise ${wait.name}` }, "Raise it"),
  );
}

export function explanationView(instance, explanation, appId, raise) {
  const { headline, waits, moreWaits, lastError } = explanation;
  const list = (some) => h("ul.waits", {}, some.map((wait) => waitView(wait, appId, raise)));
  const rest = waits.slice(SHOWN_WAITS);
  const troubled = waits.some((wait) => TROUBLE.includes(wait.kind));
  return h(
    "section.card.explanation",
    { "aria-label": "Explanation", "data-status": troubled ? "STALLED" : instance.status },
    h("h2", {}, prose(headline)),
    waits.length > 0 && list(waits.slice(0, SHOWN_WAITS)),
    rest.length > 0 &&
      h(
        "details",
        {},
        h("summary", {}, `${count(rest.length + moreWaits)} more`),
        list(rest),
        moreWaits > 0 && h("p.muted", {}, `The timeline has the other ${count(moreWaits)}.`),
      ),
    failureView(instance.failure),
    !instance.failure &&
      lastError &&
      h(
        ".last-error",
        {},
        h("span.kind", { "data-kind": "error" }, "last error"),
        h(
          "p.grow",
          {},
          [h("strong", {}, lastError.type), lastError.type && ": ", lastError.message, " "],
          h("span.muted", {}, lastError.source, lastError.at && [", ", ago(lastError.at)]),
        ),
      ),
  );
}
