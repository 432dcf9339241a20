// One row of the timeline: a step's name, how it stands, and a bar for each attempt.

import { apps } from "./api.js";
import { h } from "./dom.js";
import { clock, duration } from "./format.js";
import { instanceUrl } from "./router.js";
import { canRerunFrom } from "./steps.js";

const OPEN = { activity: "pending", child: "pending", timer: "sleeping", event: "waiting" };

/** Of one attempt, or else of the whole step. */
export function stateOf(step, span) {
  const { state } = span ?? step;
  const { closed } = span ?? step.spans.at(-1);
  if (state === "failed" && closed?.failure?.type === "ActivityTimeout") return "timed out";
  return state === "open" ? OPEN[step.kind] : state;
}

/** Under Events, the outcome is itself the span's first event. */
export const byHand = (span) => Boolean((span.closed ?? span.opened).resolvedByHand);

/** A child in another app has a page only if this dashboard covers that app. */
export function childLink({ instanceId, appId: app }, shownApp, props) {
  if (!instanceId) return null;
  const elsewhere = app && app !== shownApp;
  return elsewhere && !apps.includes(app)
    ? h("span.id.muted", {}, instanceId)
    : h("a.id", { href: instanceUrl(instanceId, elsewhere && { app }), ...props }, instanceId);
}

/** The number that a rerun or a resolve takes. An outcome shows that of its step. */
const numberOf = (event) => (canRerunFrom(event) ? event.eventId : event.scheduledId);

export const between = (axis, from, to) =>
  `left:${(axis.place(from) * 100).toFixed(3)}%;width:${((axis.place(to) - axis.place(from)) * 100).toFixed(3)}%`;

export function stepRow(step, { axis, now, appId }, props) {
  const bar = (shape, span) =>
    h(`span.${shape}`, {
      "data-state": span.state,
      style: between(axis, span.start, span.end ?? Math.max(now, span.start)),
    });
  const { opened } = step.spans.at(-1);
  const state = stateOf(step);
  const pauses = step.pauses.map((pause, index) => ({
    start: step.spans[index].end,
    end: step.spans[index + 1]?.start ?? pause.end,
  }));
  return h(
    ".step",
    {
      ...props,
      key: step.key,
      id: `step-${step.key}`,
      role: "option",
      "data-kind": step.kind,
      "data-state": step.state,
    },
    h(
      ".what",
      {},
      h("span.position", { title: "Event ID" }, numberOf(step.spans[0].opened)),
      h("span.glyph", { role: "img", "aria-label": step.kind, title: step.kind }),
      h("span.name", { title: step.name }, step.name),
      step.spans.length > 1 && h("span.tag.attempts", {}, `${step.spans.length} attempts`),
      opened.appId && opened.appId !== appId && h("span.tag", {}, opened.appId),
      state !== "done" && step.kind !== "workflow" && !step.raw && h("span.tag.state", {}, state),
      step.spans.some(byHand) && h("span.tag", {}, "by hand"),
      step.kind === "child" &&
        opened.instanceId &&
        h("span.tail", { title: opened.instanceId }, childLink(opened, appId, { tabindex: -1 })),
    ),
    h(
      ".took",
      {},
      step.instant
        ? h("span.muted", {}, clock(step.start))
        : duration((step.end ?? now) - step.start),
    ),
    h(
      ".track",
      {},
      pauses.map((span) => bar("pause", span)),
      step.spans.map((span) => bar(step.instant ? "mark" : "bar", span)),
    ),
  );
}
