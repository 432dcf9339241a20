// The list of an app's schedules, and one schedule's page.

import { apps, get } from "./api.js";
import { h, redraw } from "./dom.js";
import { count, errorOf, plural } from "./format.js";
import { grid } from "./grid.js";
import { ago, appLink, card, empty, fact, heading, prose, statusPill, when } from "./parts.js";
import { SHOWN_BYTES, payloadView } from "./payload.js";
import { Poll } from "./poll.js";
import { instanceUrl, listUrl, pageUrl } from "./router.js";
import { scheduleButtons } from "./schedule-actions.js";

const PAGE_ROWS = 50;
const RECENT_RUNS = 10;

/** The runs of a schedule in another app have pages only if this dashboard covers that app. */
const isCovered = ({ targetAppId }) => !targetAppId || apps.includes(targetAppId);
const inTarget = ({ targetAppId }) => targetAppId && { app: targetAppId };

const runLink = (schedule, id, text = h("span.id", {}, id)) =>
  isCovered(schedule) ? h("a", { href: instanceUrl(id, inTarget(schedule)) }, text) : text;

const workflowOf = ({ workflow, targetAppId }) => [
  h("span.name", {}, workflow),
  targetAppId && [" in ", appLink(targetAppId)],
];

const SCHEDULES = {
  Name: ({ name, problem }) => [
    h("a", { href: pageUrl("/schedule", { name }) }, name),
    problem && h("p.trouble", {}, prose(problem)),
  ],
  Status: ({ status }) => statusPill(status),
  Workflow: workflowOf,
  When: ({ cron }) => cron && h("code", {}, cron),
  "Next run": ({ nextRuns: [next] }) => (next ? ago(next) : h("span.muted", {}, "None")),
  "Last run": (schedule) => {
    const run = schedule.lastRun;
    if (!run) return h("span.muted", {}, "None");
    if (!run.status) return ago(run.dueAt);
    return [runLink(schedule, run.id, ago(run.dueAt)), " ", statusPill(run.status)];
  },
  Skipped: ({ missed, overlapped, refused }) => count(missed + overlapped + refused),
};

/** Loads and draws `/schedules`, one page of them in order of name. */
export class SchedulesPage {
  title = "Schedules";
  poll = new Poll(async () => {
    this.#page = await get("schedules", { cursor: this.id, limit: PAGE_ROWS, payloadLimit: 1 });
  });
  #page = null;

  constructor({ cursor }) {
    this.id = cursor;
  }

  view() {
    return [heading(this.title), h("section.card", {}, this.#table())];
  }

  #table() {
    const { error } = this.poll;
    if (error && !(error.outage && this.#page))
      return empty("Cannot list schedules", error.message);
    if (!this.#page) return empty("Loading…");
    const { schedules, next } = this.#page;
    return [
      schedules.length
        ? grid("Schedules", SCHEDULES, schedules, ({ name }) => name)
        : empty("No schedules", prose("`perdure schedule create` adds one.")),
      (this.id || next) &&
        h(
          "nav.line",
          { "aria-label": "Pages" },
          this.id && h("a", { href: pageUrl("/schedules") }, "First page"),
          next && h("a", { href: pageUrl("/schedules", { cursor: next }) }, "Next page"),
        ),
    ];
  }
}

function skippedView({ missed, overlapped, refused }) {
  const lines = [
    missed && `${count(missed)} missed, because the schedule had fallen behind.`,
    overlapped && `${count(overlapped)} skipped, because the last run had not finished.`,
    refused && `${count(refused)} refused when the run was to start.`,
  ].filter(Boolean);
  return lines.length ? lines.map((line) => h("p", {}, line)) : h("p.muted", {}, "None.");
}

const NO_NEXT_RUN = {
  PAUSED: "None until it is resumed.",
  COMPLETED: "None. It has reached its end time or its number of runs.",
  FAILED: "None until its problem is mended.",
};

/** Loads and draws `/schedule`: what one schedule starts and when, its runs, and its actions. */
export class SchedulePage {
  poll = new Poll(() => this.#load());
  #schedule = null;
  /** The latest runs, or why they cannot be listed. */
  #runs = null;
  #asking = null;

  constructor(name) {
    this.id = this.title = name;
  }

  async #load() {
    const schedule = await get("schedule", { name: this.id, payloadLimit: SHOWN_BYTES });
    const query = { idPrefix: schedule.runIdPrefix, limit: RECENT_RUNS, payloadLimit: 200 };
    // Another app that is down must not hide the schedule, which may be waiting for it.
    this.#schedule = schedule;
    if (this.#asking) return;
    this.#asking = get("instances", query, null, schedule.targetAppId)
      .then(({ instances }) => instances)
      .catch((error) => error.message)
      .then((runs) => ((this.#runs = runs), (this.#asking = null), redraw()));
  }

  view() {
    const [schedule, { error }] = [this.#schedule, this.poll];
    const back = h("a", { href: pageUrl("/schedules") }, "Schedules");
    if (!schedule || error?.status === 404)
      return [
        heading(this.id, back),
        error ? empty("Cannot show this schedule", error.message) : empty("Loading…"),
      ];
    const { status, problem, undelivered, nextRuns } = schedule;
    const wholeInput = async () => (await get("schedule", { name: this.id, payloadLimit: 0 })).input;
    return [
      heading(
        this.id,
        back,
        statusPill(status),
        scheduleButtons(schedule, () => this.poll.now()),
      ),
      this.#facts(schedule),
      error && !error.outage && h("p.problem", { role: "alert" }, error.message),
      problem && h("p.problem", { key: "problem" }, prose(problem)),
      undelivered.length > 0 &&
        h(
          "p.advice",
          {},
          h("strong", {}, `${plural(undelivered.length, "run")} could not be started yet. `),
          "Later times wait until the app takes ",
          h("code", {}, undelivered[0]),
          ".",
        ),
      card("Recent runs", {}, this.#runsView(schedule)),
      h(
        ".columns",
        {},
        card(
          "Next runs",
          {},
          nextRuns.length
            ? nextRuns.map((at) => h("p.line", {}, when(at), h("span.muted", {}, ago(at))))
            : h("p.muted", {}, NO_NEXT_RUN[status]),
        ),
        card("Times that started no run", {}, skippedView(schedule)),
        schedule.input && h("section.card", {}, payloadView("Input", schedule.input, wholeInput)),
      ),
    ];
  }

  #facts(schedule) {
    const { cron, runs, repeats, startAt, endAt, createdAt, skipMissed, skipOverlap } = schedule;
    return h(
      "dl.facts",
      {},
      schedule.workflow && fact("Starts", workflowOf(schedule)),
      cron && fact("When", h("code", {}, cron)),
      fact("Runs", count(runs), repeats && ` of ${count(repeats)}`),
      startAt && fact("From", when(startAt)),
      endAt && fact("Until", when(endAt)),
      skipOverlap && fact("Overlap", "Skipped"),
      (skipMissed || skipOverlap) && fact("Catching up", "The latest time only"),
      createdAt && fact("Created", when(createdAt)),
    );
  }

  #runsView(schedule) {
    const [runs, { lastRun, runIdPrefix }] = [this.#runs, schedule];
    const note = (...text) => h("p.muted", {}, text);
    if (runs === null) return note("Loading…");
    if (typeof runs === "string")
      return [
        lastRun &&
          h(
            "p",
            {},
            "The last is ",
            h("code", {}, lastRun.id),
            " ",
            lastRun.status && statusPill(lastRun.status),
          ),
        note("They cannot be listed. ", runs),
      ];
    if (!runs.length) return note(lastRun ? "None is in the store." : "It has started none yet.");
    const columns = {
      Run: ({ id }) => runLink(schedule, id),
      Status: (run) => [
        statusPill(run.status),
        run.failureMessage && h("p.trouble", {}, errorOf(run)),
      ],
      Created: ({ createdAt }) => ago(createdAt),
    };
    const all = listUrl({ idPrefix: runIdPrefix, ...inTarget(schedule) });
    return [grid("Runs", columns, runs, ({ id }) => id), h("a", { href: all }, "List all its runs")];
  }
}
