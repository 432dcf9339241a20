import { appendFileSync, existsSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

import { order } from "./release.js";
import { watchSuggestion } from "./suggestion.js";

const gateFor = ({ count, gate }, index) => (index >= Math.floor(count / 2) ? gate : undefined);

export const activities = {
  async increment(_, { start, gate }) {
    if (gate) {
      appendFileSync(`${gate}.entered`, ".");
      while (!existsSync(gate)) await sleep(50);
      appendFileSync(`${gate}.left`, ".");
    }
    return start + 1;
  },
  refuse() {
    throw new Error("out of stock");
  },
  fill: (_, size) => "x".repeat(size),
  repeat: (_, text) => text,
};

for (const name of ["audit", "reserve", "charge", "slow"]) activities[name] = activities.increment;

export const workflows = {
  order,

  async *chain(ctx, job) {
    let value = job.start;
    for (let index = 0; index < job.count; index++) {
      value = yield ctx.callActivity("increment", { start: value, gate: gateFor(job, index) });
    }
    return value;
  },

  async *fanOut(ctx, job) {
    const tasks = Array.from({ length: job.count }, (_, index) =>
      ctx.callActivity("increment", { start: index, gate: gateFor(job, index) }),
    );
    return yield ctx.whenAll(tasks);
  },

  async *nap(ctx, seconds) {
    const began = ctx.getCurrentUtcDateTime();
    yield ctx.createTimer(seconds);
    return ctx.getCurrentUtcDateTime() - began;
  },

  async *collect(ctx, { count }) {
    const seen = [];
    while (seen.length < count) seen.push(yield ctx.waitForExternalEvent("item"));
    return seen;
  },

  async *relay(ctx, { count, seen = [] }) {
    seen.push(yield ctx.waitForExternalEvent("item"));
    if (seen.length === count) return seen;
    ctx.continueAsNew({ count, seen }, true);
  },

  async *parent(ctx, job) {
    return yield ctx.callChildWorkflow(job.child, job);
  },

  async *doomed(ctx) {
    yield ctx.callActivity("refuse");
  },

  async *echo(ctx, text) {
    return yield ctx.callActivity("repeat", text);
  },

  async *hoard(ctx, { count, size }) {
    let total = 0;
    for (let step = 0; step < count; step++) total += (yield ctx.callActivity("fill", size)).length;
    return total;
  },

  async *heed(ctx, { start = 0, count, size, seen = [] }) {
    const suggested = watchSuggestion(ctx);
    for (let step = start + 1; step <= count; step++) {
      yield ctx.callActivity("fill", size);
      // Asked twice, because the answer has to stay true.
      if (suggested() && suggested()) {
        ctx.continueAsNew({ start: step, count, size, seen: [...seen, step] }, true);
        return;
      }
    }
    return seen;
  },
};
