// What each bulk action does to the rows that match, and how it says so.
//
// `inspect(row)` reads what the sidecar knows of one row. `choose(rows, values)` gets the rows with
// that as `found`, and the dialog's fields. It returns the `requests` to send, the `total` number
// of workflows that they change, and a `view` of that.

import { get } from "./api.js";
import { checkField, sample, textField, warning } from "./dialog.js";
import { h } from "./dom.js";
import { familyOf, reachOf, reachView, target } from "./ending.js";
import { count, plural } from "./format.js";
import { FINISHED, UNFINISHED } from "./parts.js";
import { planWarnings, stepName } from "./rerun.js";

const listed = (rows) =>
  sample(rows.map((row) => [h("code", {}, row.id), " ", h("span.muted", {}, row.name)]));

const leftOut = (rows, why) =>
  rows.length > 0 && h("p.muted", { key: why }, `Left out: ${count(rows.length)} ${why}.`);

function ending(action, verb, rows, { recursive, reason }) {
  const families = rows.flatMap((row) => row.found ?? []);
  const reach = reachOf(action, families, { recursive });
  const refused = new Set(reach.refused.map((family) => family.id));
  const [chosen, left] = [false, true].map((is) => rows.filter((r) => refused.has(r.id) === is));
  const unread = rows.length - families.length;
  const options = { recursive: !!recursive, output: reason && JSON.stringify(reason) };
  const why = action === "purge" ? "with an unfinished child" : "that finished meanwhile";
  return {
    requests: chosen.map((row) => ({ row, body: { ...target(row), ...options } })),
    total: reach.total + unread,
    /** The children that went with those that are done. */
    extra: (done) =>
      reachOf(
        action,
        families.filter((family) => done.has(family.id)),
        { recursive },
      ).children.length,
    view: [
      h("div", { key: "matching" }, h("p", {}, `Matching: ${count(chosen.length)}.`), listed(chosen)),
      leftOut(left, why),
      reachView(action, reach),
      unread > 0 && warning("unread", `The relatives of ${count(unread)} could not be counted.`),
      checkField("recursive", `${verb} their children too, even those that do not match`, true),
      action === "terminate" &&
        textField("reason", "Reason", {
          placeholder: "Optional",
          hint: "It becomes their output, and a parent's error quotes it.",
        }),
    ],
  };
}

/** For each row, its steps. Says in how many rows each step is. */
function tally(title, stepsOfRows) {
  const found = new Map();
  for (const steps of stepsOfRows) {
    for (const [key, step] of new Map(steps.map((each) => [`${each.kind} ${each.name}`, each])))
      found.set(key, { step, rows: (found.get(key)?.rows ?? 0) + 1 });
  }
  const lines = [...found.values()]
    .sort((one, other) => other.rows - one.rows)
    .map(({ step, rows }) => [stepName(step), ` in ${plural(rows, "workflow")}`]);
  return (
    lines.length > 0 &&
    h("section.plan", { key: title, "aria-label": title }, h("h3", {}, title), sample(lines))
  );
}

/** The first reason that fits keeps a row from being rerun, unless its box is ticked. */
const NO_RERUN = [
  { why: "with a parent, since only a root can be rerun", fits: (row) => row.parentId },
  { why: "that could not be read", fits: ({ found }) => !found },
  { why: "with a rerun already", fits: ({ found }) => found.reruns.length },
  { why: "in which no step failed", fits: ({ found }) => !found.from },
  { why: "that began as a rerun", fits: ({ found }) => found.rerunOf, box: "reruns" },
  { why: "that may do a step twice", fits: ({ found }) => found.repeats.steps.length, box: "risky" },
];

function reruns(rows, values) {
  let chosen = rows;
  const exceptions = NO_RERUN.map(({ why, fits, box }) => {
    const these = chosen.filter(fits);
    if (!values[box]) chosen = chosen.filter((row) => !fits(row));
    const offer = `Include ${count(these.length)} ${why}`;
    return box ? these.length > 0 && checkField(box, offer, !!values[box]) : leftOut(these, why);
  });
  const plans = chosen.map((row) => row.found);
  return {
    requests: chosen.map((row) => ({
      row,
      body: { ...target(row), eventId: row.found.from.eventId, once: true },
    })),
    total: chosen.length,
    view: [
      exceptions,
      listed(chosen),
      tally(
        "Begins at",
        plans.map((plan) => [plan.from]),
      ),
      tally(
        "May be done twice",
        plans.map((plan) => plan.repeats.steps),
      ),
      planWarnings(plans),
    ],
  };
}

export const KINDS = {
  terminate: {
    verb: "Terminate",
    past: "Terminated",
    which: "unfinished",
    statuses: UNFINISHED,
    effect: "They end for good, and none of their clean-up code runs.",
    inspect: (row) => familyOf(row.id),
    choose: (rows, values) => ending("terminate", "Terminate", rows, values),
  },
  purge: {
    verb: "Purge",
    past: "Purged",
    which: "finished",
    statuses: FINISHED,
    effect: "Their histories and payloads are deleted. It cannot be undone.",
    inspect: (row) => familyOf(row.id),
    choose: (rows, values) => ending("purge", "Purge", rows, values),
  },
  retry: {
    verb: "Retry",
    past: "Retried",
    which: "stalled",
    statuses: ["STALLED"],
    effect:
      "Each tries its stalled step again now. Completed steps are not repeated. If the cause is still there, it stalls again.",
    choose: (rows) => ({
      requests: rows.map((row) => ({ row, body: target(row) })),
      total: rows.length,
      view: listed(rows),
    }),
  },
  rerun: {
    verb: "Rerun",
    past: "Reran",
    which: "failed",
    statuses: ["FAILED"],
    effect:
      "Each gets one new workflow, which keeps the earlier results and begins at the step that failed. Nothing is undone.",
    inspect: (row) => (row.parentId ? null : get("rerun-plan", { id: row.id })),
    choose: reruns,
  },
};
