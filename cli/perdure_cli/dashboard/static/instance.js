// The page of one workflow.

import { actionButtons, raiseEvent } from "./actions.js";
import { apps, get } from "./api.js";
import { h, redraw } from "./dom.js";
import { explanationView } from "./explanation.js";
import { duration } from "./format.js";
import { History } from "./history.js";
import { FINISHED, ago, card, copyButton, empty, fact, notify, statusPill, when } from "./parts.js";
import { SHOWN_BYTES, payloadView } from "./payload.js";
import { Poll } from "./poll.js";
import { instanceUrl, listUrl } from "./router.js";
import { sizeView } from "./size.js";
import { canRerunFrom } from "./steps.js";
import { Timeline } from "./timeline.js";

/** Loads and draws one workflow. `main.js` makes a new one for each visit. */
export class InstancePage {
  poll = new Poll(() => this.#load());
  #instance = null;
  #explanation = null;
  #now = Date.now();
  /** The instance as it was when everything else was last loaded. */
  #caughtUpWith = null;
  #history;
  #timeline;

  constructor(id) {
    this.id = this.title = id;
    this.#history = new History(id);
    this.#timeline = new Timeline(this.#history);
  }

  get names() {
    return this.#instance ? [this.#instance.name] : [];
  }

  async #load() {
    const instance = await get("instance", { id: this.id, payloadLimit: SHOWN_BYTES });
    const version = JSON.stringify(instance);
    const changed = version !== this.#caughtUpWith;
    this.#now = Date.now();
    if (changed) this.#instance = instance;
    else if (FINISHED.includes(instance.status)) return;
    try {
      this.#explanation = await get("explain", { id: this.id });
    } finally {
      redraw();
      if (changed || this.#explanation?.history.events !== this.#history.events.length)
        await this.#history.catchUp(redraw);
    }
    this.#caughtUpWith = version;
  }

  #done = (message) => {
    notify(message);
    this.poll.now();
  };

  view(overview) {
    const [instance, explanation, { error }] = [this.#instance, this.#explanation, this.poll];
    const back = h("a", { href: listUrl() }, "Show all workflows");
    if (error?.status === 404)
      return empty(
        "No such workflow",
        h("code", {}, this.id),
        " was purged, belongs to another app, or has not been started. ",
        back,
      );
    if (!instance)
      return error
        ? empty("Cannot show this workflow", error.message, " ", back)
        : empty("Loading…");
    const appId = overview?.appId;
    const steps = this.#timeline.steps(instance);
    return [
      this.#heading(instance, steps),
      this.#facts(instance, steps, appId),
      error && !error.outage && h("p.problem", { role: "alert" }, error.message),
      explanation &&
        explanationView(instance, explanation, appId, (name) =>
          raiseEvent(instance, this.#done, name),
        ),
      this.#timeline.view({ instance, appId, now: this.#now, loaded: this.#caughtUpWith !== null }),
      h(".columns", {}, this.#payloads(instance), explanation && sizeView(explanation.history)),
    ];
  }

  #heading(instance, steps) {
    const awaited = this.#explanation?.waits.find((wait) => wait.kind === "event")?.name;
    const fits = (step) => canRerunFrom(step.spans[0].opened);
    const failed =
      instance.status === "FAILED" &&
      steps.findLast((step) => step.state === "failed" && fits(step));
    return h(
      ".heading",
      {},
      h(
        ".grow",
        {},
        h(
          "nav.crumbs",
          { "aria-label": "Breadcrumbs" },
          h("a", { href: listUrl() }, "Workflows"),
          " / ",
          h("a", { href: listUrl({ name: instance.name }) }, instance.name),
        ),
        h(
          ".line",
          {},
          h("h1", {}, instance.id),
          statusPill(instance.status),
          copyButton("the ID", instance.id),
        ),
      ),
      actionButtons(instance, {
        done: this.#done,
        awaited,
        rerunFrom: (failed || steps.find(fits))?.spans[0].opened,
      }),
    );
  }

  #facts(instance, steps, appId) {
    const { createdAt, completedAt, parentId, parentAppId } = instance;
    const elsewhere = parentAppId && parentAppId !== appId;
    return h(
      "dl.facts",
      {},
      fact("Created", when(createdAt)),
      instance.scheduledStartAt && fact("Scheduled for", when(instance.scheduledStartAt)),
      completedAt
        ? fact("Finished", when(completedAt))
        : fact("Last change", ago(instance.updatedAt)),
      fact(
        "Duration",
        duration((completedAt ? Date.parse(completedAt) : Date.now()) - Date.parse(createdAt)),
      ),
      instance.version && fact("Version", instance.version),
      parentId &&
        fact(
          "Parent",
          elsewhere && !apps.includes(parentAppId)
            ? parentId
            : h("a.id", { href: instanceUrl(parentId, elsewhere && { app: parentAppId }) }, parentId),
          elsewhere && ` in ${parentAppId}`,
        ),
      steps.some((step) => step.kind === "child") &&
        fact("Children", h("a", { href: listUrl({ parent: instance.id }) }, "List them")),
    );
  }

  #payloads(instance) {
    const shown = (label, field) =>
      payloadView(
        label,
        instance[field],
        async () => (await get("instance", { id: this.id, payloadLimit: 0 }))[field],
      );
    const none = (text) => h("p.muted", {}, text);
    const finished = FINISHED.includes(instance.status);
    return [
      h(
        "section.card",
        { key: "input" },
        shown("Input", "input") ?? [h("h2", {}, "Input"), none("It was started without one.")],
      ),
      instance.output || instance.customStatus
        ? h(
            "section.card",
            { key: "output" },
            shown("Output", "output"),
            shown("Custom status", "customStatus"),
          )
        : card("Output", {}, none(finished ? "It returned nothing." : "It has not finished.")),
    ];
  }
}
