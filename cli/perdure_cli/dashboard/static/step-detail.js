// The panel beside the timeline: one step's input, and the result or failure of each attempt.

import { h, redraw } from "./dom.js";
import { deliveryFacts } from "./explanation.js";
import { duration, plural } from "./format.js";
import { appLink, fact, when } from "./parts.js";
import { SHOWN_BYTES, failureView, payloadView } from "./payload.js";
import { canRerun, rerun } from "./rerun.js";
import { byHand, childLink, stateOf } from "./step-row.js";
import { canRerunFrom } from "./steps.js";

const SHOWN_ATTEMPTS = 20;
const LABELS = {
  taskCompleted: "Output",
  childWorkflowInstanceCompleted: "Output",
  executionCompleted: "Output",
  executionTerminated: "Output",
  executionSuspended: "Reason",
  executionResumed: "Reason",
  eventRaised: "Data",
};

/** Draws the step that is selected in the timeline, and fetches more of its payloads. */
export class StepDetail {
  #history;
  #fuller = new WeakMap();

  constructor(history) {
    this.#history = history;
  }

  /** The history holds only previews. */
  #payload(event) {
    if (!event?.payload) return null;
    if (!this.#fuller.has(event)) {
      this.#fuller.set(event, event.payload);
      if (event.payload.truncated) {
        this.#history.payloadOf(event, SHOWN_BYTES).then(
          (payload) => (this.#fuller.set(event, payload), redraw()),
          () => this.#fuller.delete(event),
        );
      }
    }
    return payloadView(LABELS[event.type] ?? "Input", this.#fuller.get(event), () =>
      this.#history.payloadOf(event, 0),
    );
  }

  #attempts(step, now, appId) {
    const outcome = (span) => [
      byHand(span) && h("p.muted", {}, "This outcome was given by hand, and not by a worker."),
      failureView(span.closed?.failure),
      this.#payload(span.closed),
    ];
    if (step.spans.length === 1) return outcome(step.spans[0]);
    const hidden = Math.max(step.spans.length - SHOWN_ATTEMPTS, 0);
    const telling = step.spans.findLast((span) => span.closed);
    const attempts = step.spans
      .slice(hidden)
      .map((span, index) =>
        h(
          "details.attempt",
          { key: span.opened.position, open: span === telling, "data-state": span.state },
          h(
            "summary",
            {},
            `Attempt ${hidden + index + 1} `,
            h("span.tag.state", {}, stateOf(step, span)),
            h("span.muted", {}, ` ${duration((span.end ?? now) - span.start)}`),
          ),
          childLink(span.opened, appId),
          outcome(span),
        ),
      );
    return [
      attempts.reverse(),
      hidden > 0 &&
        h("p.muted", {}, `${plural(hidden, "earlier attempt")} can be found under Events.`),
    ];
  }

  view(step, { instance, now, appId, steps, openActivity, resolve }, close) {
    const [{ opened }, last] = [step.spans[0], step.spans.at(-1)];
    const pause = step.pauses.at(-1);
    const open = last.opened.type === "taskScheduled" && openActivity(last);
    const deliveries = open ? deliveryFacts(open) : [];
    return h(
      "aside.detail",
      { key: step.key, "aria-label": "Step" },
      h(
        "header",
        { "data-kind": step.kind },
        h("span.glyph"),
        h("h3.grow", {}, step.name),
        h("button.quiet", { onclick: close }, "Close"),
      ),
      h(
        "dl.facts",
        {},
        fact(step.instant ? "At" : "Scheduled", when(opened.at, true)),
        !step.instant &&
          fact(step.end === null ? "So far" : "Took", duration((step.end ?? now) - step.start)),
        opened.eventId !== null && fact("Event ID", opened.eventId),
        opened.fireAt && fact(step.kind === "event" ? "Timeout" : "Due", when(opened.fireAt)),
        step.state === "retrying" &&
          pause.opened.fireAt &&
          fact("Next attempt", when(pause.opened.fireAt)),
        deliveries.length > 0 && fact("Delivery", deliveries.join(", ")),
        opened.appId && fact("App", appLink(opened.appId)),
        last.opened.instanceId && fact("Instance", childLink(last.opened, appId)),
      ),
      opened.detail && h("p", {}, opened.detail),
      failureView(opened.failure),
      this.#attempts(step, now, appId),
      this.#payload(opened),
      canRerun(instance) &&
        canRerunFrom(opened) &&
        h("button", { onclick: () => rerun(instance, steps, opened.eventId) }, "Rerun from here"),
      open && h("button", { key: "resolve", onclick: () => resolve(open) }, "Resolve"),
    );
  }
}
