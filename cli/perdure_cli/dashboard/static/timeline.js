// Steps as bars on a time axis. Only the rows in view are drawn, however long the history.

import { axisOf } from "./axis.js";
import { h, redraw } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { empty, select } from "./parts.js";
import { instanceUrl, params } from "./router.js";
import { StepDetail } from "./step-detail.js";
import { between, stepRow } from "./step-row.js";
import { eventsAsSteps, stepsOf } from "./steps.js";

const ROW_PX = 30;
const VIEW_ROWS = 16;
const SPARE_ROWS = 12;
const TICK_PX = 100;
/** With more steps than this, one axis for all of them leaves every bar a sliver. */
const MANY_STEPS = 200;
const KINDS = {
  "": "All kinds",
  activity: "Activities",
  timer: "Timers",
  event: "Events",
  child: "Children",
  workflow: "Lifecycle",
};
const STATES = { "": "Any state", failed: "Failed or retried", open: "Unfinished" };
const AXES = { folded: "Fold idle time", linear: "True to scale", rows: "Fit rows in view" };
const MOVES = {
  ArrowDown: 1,
  ArrowUp: -1,
  PageDown: VIEW_ROWS,
  PageUp: -VIEW_ROWS,
  End: Infinity,
  Home: -Infinity,
};

const IN_STATE = {
  "": () => true,
  failed: (step) =>
    step.spans.some((span) => span.state === "failed" || span.state === "timed out"),
  open: (step) => step.end === null || step.state === "abandoned",
};

/** Calls `compute` again only when an argument differs. */
function remembered(compute) {
  let last, value;
  return (...given) => {
    if (!last || given.some((each, index) => each !== last[index]))
      value = compute(...(last = given));
    return value;
  };
}

/** The instance page's timeline, which keeps the selected step and the filters across redraws. */
export class Timeline {
  #history;
  #detail;
  #choices = { raw: "events" in params(), kind: "", state: "", text: "", axis: null };
  #selected = params().step ? Number(params().step) : null;
  #opened = false;
  #scroller = null;
  #top = 0;
  #trackPx = 600;
  #track = null;
  #resizes = new ResizeObserver(
    ([{ contentRect }]) => ((this.#trackPx = contentRect.width || 600), redraw()),
  );
  #steps = remembered(stepsOf);
  #rawSteps = remembered(eventsAsSteps);
  #axis = remembered(axisOf);
  #matching = remembered((steps, kind, state, text) =>
    steps.filter(
      (step) =>
        (!kind || step.kind === kind) &&
        IN_STATE[state](step) &&
        (!text || step.name.toLowerCase().includes(text)),
    ),
  );

  constructor(history) {
    this.#history = history;
    this.#detail = new StepDetail(history);
  }

  steps(instance) {
    return this.#steps(
      this.#history.events,
      instance.completedAt && Date.parse(instance.completedAt),
    );
  }

  #select(key) {
    this.#selected = key;
    redraw();
    history.replaceState(
      history.state,
      "",
      instanceUrl(this.#history.id, { events: this.#choices.raw ? 1 : null, step: key }),
    );
  }

  #choose(changes) {
    Object.assign(this.#choices, changes);
    if (!("axis" in changes)) this.#scrollTo(0);
    redraw();
  }

  #scrollTo(top) {
    if (this.#scroller) this.#scroller.scrollTop = top;
    this.#top = this.#scroller?.scrollTop ?? 0;
    redraw();
  }

  #reveal(index) {
    this.#scrollTo(Math.min(Math.max(this.#top, (index + 1 - VIEW_ROWS) * ROW_PX), index * ROW_PX));
  }

  #key(event, rows) {
    if (event.key === "Escape") return this.#select(null);
    if (!(event.key in MOVES)) return;
    event.preventDefault();
    const current = rows.findIndex((step) => step.key === this.#selected);
    const from = current >= 0 ? current : Math.ceil(this.#top / ROW_PX) - 1;
    const index = Math.max(Math.min(from + MOVES[event.key], rows.length - 1), 0);
    this.#reveal(index);
    this.#select(rows[index].key);
  }

  /** `context` is what `InstancePage.view` puts together. */
  view(context) {
    const { raw, kind, state, text } = this.#choices;
    const all = raw ? this.#rawSteps(this.#history.events) : this.steps(context.instance);
    const rows = this.#matching(all, kind, state, text.toLowerCase());
    const axis = this.#choices.axis ?? (all.length > MANY_STEPS ? "rows" : "folded");
    const selected = all.find((step) => step.key === this.#selected);
    const nothing = all.length
      ? empty("Nothing matches these filters")
      : context.loaded
        ? empty("Nothing has happened yet", "Steps appear once a worker has taken the first turn.")
        : empty("Loading…");
    return h(
      "section.card.timeline",
      { "aria-label": "Timeline" },
      this.#toolbar(axis, rows.length, all.length),
      h(
        ".panes",
        { style: `--row:${ROW_PX}px;--rows:${VIEW_ROWS}` },
        rows.length ? this.#chart(rows, axis, context) : nothing,
        selected &&
          this.#detail.view(selected, context, () => (this.#select(null), this.#scroller?.focus())),
      ),
    );
  }

  #toolbar(axis, shown, total) {
    const { raw, kind, state } = this.#choices;
    const tab = (label, value) =>
      h(
        "button",
        {
          "aria-pressed": raw === value,
          onclick: () => (this.#choose({ raw: value }), this.#select(null)),
        },
        label,
      );
    const chooser = (name, label, value, choices) =>
      select(
        {
          key: name,
          "aria-label": label,
          value,
          onchange: ({ target }) => this.#choose({ [name]: target.value }),
        },
        choices,
      );
    return h(
      ".toolbar",
      {},
      h(".tabs", {}, tab("Timeline", false), tab("Events", true)),
      h(
        "span.muted.grow",
        {},
        shown < total && `${count(shown)} of `,
        plural(total, raw ? "event" : "step"),
      ),
      h("input", {
        type: "search",
        placeholder: "Filter by name",
        "aria-label": "Filter by name",
        oninput: ({ target }) => this.#choose({ text: target.value }),
      }),
      chooser("kind", "Kind", kind, KINDS),
      chooser("state", "State", state, STATES),
      chooser("axis", "Time axis", axis, AXES),
    );
  }

  #chart(rows, mode, context) {
    const first = Math.max(Math.min(Math.floor(this.#top / ROW_PX), rows.length - VIEW_ROWS), 0);
    const axis = this.#axis(
      mode === "rows" ? rows.slice(Math.max(first - 1, 0), first + VIEW_ROWS + 2) : rows,
      context.now,
      mode !== "linear",
    );
    const from = Math.max(first - SPARE_ROWS, 0);
    const drawn = rows.slice(from, first + VIEW_ROWS + SPARE_ROWS);
    const row = (step, index) =>
      stepRow(
        step,
        { ...context, axis },
        {
          style: `top:${(from + index) * ROW_PX}px`,
          "aria-selected": step.key === this.#selected,
          "aria-posinset": from + index + 1,
          "aria-setsize": rows.length,
          onclick: ({ target }) => target.closest("a") || this.#select(step.key),
        },
      );
    const scroller = {
      role: "listbox",
      tabindex: 0,
      "aria-label": "Steps",
      "aria-activedescendant": drawn.some((step) => step.key === this.#selected)
        ? `step-${this.#selected}`
        : null,
      onscroll: ({ target }) => ((this.#top = target.scrollTop), redraw()),
      onkeydown: (event) => this.#key(event, rows),
      ref: (node) => this.#placed(node, rows, context),
    };
    return h(
      ".chart",
      { class: context.steps.some((step) => step.kind === "child") && "with-children" },
      this.#ruler(axis),
      h(
        ".rows",
        scroller,
        h(".sheet", { style: `height:${rows.length * ROW_PX}px` }, drawn.map(row)),
      ),
    );
  }

  /** It opens at the step that a link names, or at the end, where a workflow waits or went wrong. */
  #placed(scroller, rows, { loaded, instance }) {
    if (scroller !== this.#scroller) this.#top = 0;
    this.#scroller = scroller;
    if (this.#opened || !loaded) return;
    this.#opened = true;
    const linked = rows.findIndex((step) => step.key === this.#selected);
    if (linked >= 0) this.#reveal(linked);
    else if (instance.status !== "COMPLETED" && this.#top === 0) this.#reveal(rows.length - 1);
  }

  #ruler(axis) {
    const ref = (node) => {
      if (node === this.#track) return;
      this.#resizes.disconnect();
      this.#resizes.observe((this.#track = node));
    };
    return h(
      ".ruler",
      { "aria-hidden": true },
      h(".what", {}, this.#choices.raw ? "Event" : "Step"),
      h(".took", {}, this.#choices.raw ? "At" : "Took"),
      h(
        ".track",
        { ref },
        axis
          .ticks(TICK_PX / this.#trackPx)
          .map(({ x, label }) => h("span.tick", { style: `left:${x * 100}%` }, label)),
        axis.folds.map(({ from, to }) =>
          h("span.fold", { style: between(axis, from, to) }, duration(to - from)),
        ),
      ),
    );
  }
}
