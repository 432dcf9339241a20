// Folds a history into steps: a row for each activity, timer, event or child, with all its attempts.
//
// A step is {key, kind, name, state, start, end, spans, pauses}. A span is one attempt:
// {opened, closed, state, start, end}, the first two being events. `end` is null while it goes on.

import { words } from "./format.js";

const OPENS = {
  taskScheduled: "activity",
  childWorkflowInstanceCreated: "child",
  timerCreated: "timer",
};
const CLOSES = {
  taskCompleted: ["activity", "done"],
  taskFailed: ["activity", "failed"],
  childWorkflowInstanceCompleted: ["child", "done"],
  childWorkflowInstanceFailed: ["child", "failed"],
  timerFired: ["timer", "done"],
};
const RETRIES = { activityRetry: "activity", childWorkflowRetry: "child" };
const MOMENTS = {
  executionStarted: "Started",
  executionSuspended: "Suspended",
  executionResumed: "Resumed",
  executionStalled: "Stalled",
  executionTerminated: "Told to terminate",
  continueAsNew: "Continued as new",
};

const push = (queues, key, item) =>
  queues.has(key) ? queues.get(key).push(item) : queues.set(key, [item]);
const spanOf = (event) => ({
  opened: event,
  closed: null,
  state: "open",
  start: Date.parse(event.at),
  end: null,
});
/** For a call with no `taskExecutionId`. An offloaded input gets a new reference each time. */
const callOf = ({ type, name, appId, payload }) =>
  JSON.stringify([type, name, appId, payload?.size, payload?.offloaded || payload?.text]);

function close(span, event, state) {
  Object.assign(span, { closed: event, state, end: Math.max(Date.parse(event.at), span.start) });
}

class Folder {
  steps = [];
  #open = new Map(); // By kind and event id.
  #waits = new Map(); // By event name, which SDKs compare without case.
  #failed = new Map(); // Steps whose last attempt failed, by `taskExecutionId`.
  #failures = new Set(); // Of this turn, and with no back-off yet.
  #backOffs = []; // Likewise, with no failure yet.
  #due = new Map(); // Steps whose back-off has ended, by call.

  take(event) {
    const { type } = event;
    if (type === "workflowStarted") this.endTurn();
    else if (type === "timerCreated") this.#timer(event);
    else if (type in OPENS) this.#attempt(event, OPENS[type]);
    else if (type in CLOSES) this.#outcome(event, ...CLOSES[type]);
    else if (type === "eventRaised") this.#raised(event);
    else if (type === "eventSent") this.#moment(event, "event", event.name);
    else if (type === "detachedWorkflowInstanceCreated")
      this.#moment(event, "child", event.name ?? "Detached workflow");
    else if (type === "executionCompleted") this.#moment(event, "workflow", words(event.status));
    else if (type in MOMENTS) this.#moment(event, "workflow", MOMENTS[type]);
  }

  /** Back-off timers that name no call are in the order of the failures. If some failures got
   *  none, the history does not say which, and each timer is shown as a step of its own. */
  endTurn() {
    for (const kind of Object.values(RETRIES)) {
      const failures = [...this.#failures].filter((step) => step.kind === kind);
      const pauses = this.#backOffs.filter((pause) => RETRIES[pause.opened.timerOrigin] === kind);
      pauses.forEach((pause, index) => {
        if (failures.length !== pauses.length) return this.#add("timer", "Retry back-off", pause);
        failures[index].pauses.push(pause);
        pause.step = failures[index];
      });
    }
    this.#failures.clear();
    this.#backOffs = [];
  }

  #add(kind, name, span) {
    const step = { key: span.opened.position, kind, name: name ?? "", spans: [span], pauses: [] };
    this.steps.push(step);
    return step;
  }

  #moment(event, kind, name) {
    const span = spanOf(event);
    Object.assign(span, {
      end: span.start,
      state: event.failure || event.type === "executionStalled" ? "failed" : "done",
    });
    this.#add(kind, name, span).instant = true;
  }

  #timer(event) {
    const span = spanOf(event);
    this.#open.set(`timer ${event.eventId}`, span);
    const retried = this.#failed.get(event.taskExecutionId);
    if (retried) {
      this.#failures.delete(retried);
      return void retried.pauses.push(span);
    }
    if (event.timerOrigin in RETRIES) return void this.#backOffs.push(span);
    const awaited = event.timerOrigin === "externalEvent";
    this.#add(awaited ? "event" : "timer", event.name || (awaited ? "Event" : "Timer"), span);
    if (awaited) push(this.#waits, event.name?.toLowerCase(), span);
  }

  #attempt(event, kind) {
    const span = spanOf(event);
    const retried = event.taskExecutionId
      ? this.#failed.get(event.taskExecutionId)
      : this.#due.get(this.#due.size && callOf(event))?.shift();
    this.#failed.delete(event.taskExecutionId);
    retried?.spans.push(span);
    span.step = retried ?? this.#add(kind, event.name, span);
    this.#open.set(`${kind} ${event.eventId}`, span);
  }

  #outcome(event, kind, state) {
    const span = this.#open.get(`${kind} ${event.scheduledId}`);
    if (span?.state !== "open") return;
    close(span, event, span.opened.timerOrigin === "externalEvent" ? "timed out" : state);
    if (state === "failed") {
      this.#failures.add(span.step);
      if (event.taskExecutionId) this.#failed.set(event.taskExecutionId, span.step);
    }
    if (kind === "timer" && span.step)
      push(this.#due, callOf(span.step.spans[0].opened), span.step);
  }

  #raised(event) {
    const waiting = this.#waits.get(event.name?.toLowerCase()) ?? [];
    while (waiting.length && waiting[0].state !== "open") waiting.shift();
    if (waiting.length) close(waiting.shift(), event, "done");
    else this.#moment(event, "event", event.name);
  }
}

/** `finishedAt` is null for a workflow that goes on. */
export function stepsOf(events, finishedAt) {
  const folder = new Folder();
  for (const event of events) folder.take(event);
  folder.endTurn();
  for (const step of folder.steps) {
    for (const span of [...step.spans, ...step.pauses]) {
      if (span.state === "open" && finishedAt)
        Object.assign(span, { state: "abandoned", end: Math.max(finishedAt, span.start) });
    }
    const retrying = step.pauses.at(-1)?.state === "open";
    step.state = retrying ? "retrying" : step.spans.at(-1).state;
    step.start = step.spans[0].start;
    step.end = retrying ? null : step.spans.at(-1).end;
  }
  return folder.steps.sort((one, other) => one.key - other.key);
}

/** The history as it is stored, a row for each event. */
export const eventsAsSteps = (events) =>
  events.map((event) => {
    const state = event.failure ? "failed" : "done";
    const span = { ...spanOf(event), state, end: Date.parse(event.at) };
    const kind =
      OPENS[event.type] ??
      CLOSES[event.type]?.[0] ??
      (event.type.startsWith("event") ? "event" : "workflow");
    const name = event.name ? `${event.type} ${event.name}` : event.type;
    return {
      key: event.position,
      kind,
      name,
      state,
      start: span.start,
      end: span.end,
      spans: [span],
      pauses: [],
      instant: true,
      raw: true,
    };
  });

export const canRerunFrom = (event) => event.type in OPENS;
