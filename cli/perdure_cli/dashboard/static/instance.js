// The page of one workflow.

import { actionButtons, raiseEvent, resolve } from "./actions.js";
import { apps, get } from "./api.js";
import { h, redraw } from "./dom.js";
import { explanationView } from "./explanation.js";
import { count, duration } from "./format.js";
import { History } from "./history.js";
import { FINISHED, ago, card, copyButton, empty, fact, notify, statusPill, when } from "./parts.js";
import { SHOWN_BYTES, payloadView } from "./payload.js";
import { Poll } from "./poll.js";
import { rerunLinks } from "./rerun.js";
import { instanceUrl, listUrl } from "./router.js";
import { Signature } from "./signature.js";
import { sizeView } from "./size.js";
import { Timeline } from "./timeline.js";

const isTampered = (instance) => instance.stallReason === "HISTORY_TAMPERED";

/** Loads and draws one workflow. `main.js` makes a new one for each visit. */
export class InstancePage {
  poll = new Poll(() => this.#load());
  #instance = null;
  #explanation = null;
  #now = Date.now();
  /** The instance as it was when everything else was last loaded. */
  #caughtUpWith = null;
  #signature = new Signature();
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
    this.#signature.follow(instance);
    const isOver = FINISHED.includes(instance.status) && !this.#explanation?.unawaited?.length;
    if (isOver && !changed) return;
    try {
      this.#explanation = await get("explain", { id: this.id });
    } finally {
      redraw();
      const behind = this.#explanation?.history.events !== this.#history.events.length;
      if ((changed || behind) && !isTampered(instance)) await this.#history.catchUp(redraw);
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
    const waits = [...(explanation?.waits ?? []), ...(explanation?.unawaited ?? [])];
    const context = {
      instance,
      appId,
      steps,
      now: this.#now,
      loaded: this.#caughtUpWith !== null,
      // An explanation lists only the first waits of a large fan-out.
      openActivity: ({ opened: { eventId, name }, state }) =>
        waits.find((wait) => wait.task === eventId) ??
        (state === "open" && explanation?.moreWaits > 0 && { task: eventId, name }),
      raise: (name) => raiseEvent(instance, this.#done, name),
      resolve: (activity) => resolve(instance, this.#done, activity),
    };
    return [
      this.#heading(instance, steps),
      this.#facts(instance, steps, appId),
      error && !error.outage && h("p.problem", { role: "alert" }, error.message),
      this.#signature.problem(instance),
      explanation && explanationView(explanation, context),
      !isTampered(instance) && [
        this.#timeline.view(context),
        h(".columns", {}, this.#payloads(instance), explanation && sizeView(explanation.history)),
      ],
    ];
  }

  #heading(instance, steps) {
    const awaited = this.#explanation?.waits.find((wait) => wait.kind === "event")?.name;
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
          instance.suspended && instance.status === "STALLED" && statusPill("SUSPENDED"),
          copyButton("the ID", instance.id),
        ),
      ),
      actionButtons(instance, { done: this.#done, awaited, steps }),
    );
  }

  #facts(instance, steps, appId) {
    const { completedAt, continuedAt, parentId, parentAppId, rerunOf, reruns } = instance;
    const createdAt = instance.firstCreatedAt ?? instance.createdAt;
    const elsewhere = parentAppId && parentAppId !== appId;
    return h(
      "dl.facts",
      {},
      fact(continuedAt ? "First created" : "Created", when(createdAt)),
      continuedAt && [
        fact("Generation", count(instance.generation)),
        fact("Last continued as new", when(continuedAt)),
      ],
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
      rerunOf && fact("Rerun of", rerunLinks([rerunOf]), ` from event ${rerunOf.eventId}`),
      reruns?.length > 0 && fact("Rerun as", rerunLinks(reruns)),
      this.#signature.fact(),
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
