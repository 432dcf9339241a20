// Acts on what a filter matches. It lists them first, and acts on exactly that list.

import { get, post } from "./api.js";
import { KINDS } from "./bulk-kinds.js";
import { Dialog, sample, textField } from "./dialog.js";
import { h } from "./dom.js";
import { statusesIn } from "./filters.js";
import { count, plural } from "./format.js";
import { notify } from "./parts.js";

const MOST = 10000;
const AT_ONCE = 4;
const NEEDLESS = ["ERR_INSTANCE_FINISHED", "ERR_INSTANCE_STATUS_CHANGED", "ERR_ALREADY_RERUN"];

/** The filter's statuses that this action applies to. */
export const statusesFor = (action, { status }) =>
  KINDS[action].statuses.filter((each) => !status || statusesIn(status).includes(each));

async function matching(filters, dialog) {
  const rows = [];
  let cursor;
  do {
    const page = await get("instances", { ...filters, cursor, limit: 1000, details: false });
    rows.push(...page.instances);
    cursor = page.next;
  } while (cursor && rows.length <= MOST && dialog.open);
  return rows;
}

/** Works on a few items at a time, for as long as `goesOn()`. */
function inTurn(items, goesOn, work) {
  const queue = items.values();
  async function drain() {
    for (const item of queue) if (goesOn()) await work(item);
  }
  return Promise.all(Array.from({ length: AT_ONCE }, drain));
}

/** Sets each row's `found`, where it can be read, and leaves out those that have gone. */
async function inspected(rows, inspect, dialog) {
  const gone = new Set();
  let [read, outage] = [0, null];
  await inTurn(
    rows,
    () => dialog.open && !outage,
    async (row) => {
      try {
        row.found = await inspect(row);
      } catch (error) {
        if (error.code === "ERR_INSTANCE_ID_NOT_FOUND") gone.add(row);
        if (error.outage) outage = error;
      }
      const progress = h("progress", { max: rows.length, value: ++read });
      dialog.update({ body: [h("p", {}, "Working out what this would do…"), progress] });
    },
  );
  if (outage) throw outage;
  return rows.filter((row) => !gone.has(row));
}

/** A parent that outlived its child would retry it, or run its code for a failure. */
function* parentsFirst(requests) {
  while (requests.length) {
    const ids = new Set(requests.map(({ row }) => row.id));
    const roots = requests.filter(({ row }) => !ids.has(row.parentId));
    yield roots.length ? roots : requests; // Reused IDs can make a cycle.
    requests = roots.length ? requests.filter(({ row }) => ids.has(row.parentId)) : [];
  }
}

async function apply(action, { requests, extra }, status, dialog) {
  const refusals = [];
  const done = new Set();
  let [needless, stopped] = [0, false];
  const settled = () => done.size + needless + refusals.length;
  const tally = () =>
    `${KINDS[action].past} ${count(done.size)} of ${count(requests.length)}.` +
    (needless ? ` ${count(needless)} no longer needed it.` : "");
  const report = (text) => [
    h("progress", { max: requests.length, value: settled() }),
    h("p", {}, text),
    refusals.length > 0 && h(".problem", {}, sample(refusals)),
  ];
  async function send({ row, body }) {
    try {
      await post(action, { ...body, status });
      done.add(row.id);
    } catch (error) {
      const isNeedless = error.code === "ERR_INSTANCE_ID_NOT_FOUND" || NEEDLESS.includes(error.code);
      const doubt = error.outage || error.status === 503 ? " It may still have happened." : "";
      if (isNeedless && body.recursive && done.has(row.parentId)) done.add(row.id);
      else if (isNeedless) needless += 1;
      else refusals.push([h("code", {}, row.id), `: ${error.message}${doubt}`]);
      stopped ||= error.outage;
    }
    dialog.update({ body: report(tally()) });
  }
  dialog.update({
    title: `${KINDS[action].verb} ${plural(requests.length, "matching workflow")}`,
    body: report(tally()),
    confirm: null,
    cancel: "Stop",
    stop: () => ((stopped = true), dialog.update({ cancel: "Stopping…" })),
  });
  for (const generation of parentsFirst(requests))
    await inTurn(generation, () => dialog.open && !stopped, send);

  const [children, unsent] = [extra?.(done), requests.length - settled()];
  const outcome =
    tally() +
    (children ? ` ${plural(children, "child workflow")} went with them.` : "") +
    (unsent ? ` It stopped with ${count(unsent)} not sent. What was sent stays done.` : "");
  dialog.update({ body: report(outcome), cancel: "Close" });
  if (!dialog.open) notify(outcome + (refusals.length ? ` ${count(refusals.length)} failed.` : ""));
}

export async function bulk(action, filters, refresh) {
  const { verb, which, effect, inspect, choose } = KINDS[action];
  const dialog = new Dialog({
    title: `${verb} matching workflows`,
    body: h("p", {}, "Finding them…"),
    values: { recursive: "on" },
    danger: true,
  });
  const finish = (text) => dialog.update({ body: h("p", {}, text), cancel: "Close" });
  const status = statusesFor(action, filters).join(",");
  let rows;
  try {
    // An empty status would match everything.
    rows = status ? await matching({ ...filters, status }, dialog) : [];
    if (rows.length > MOST)
      return finish(
        `More than ${count(MOST)} match. Narrow the filter, or use “perdure workflow ${action}”.`,
      );
    if (inspect) rows = await inspected(rows, inspect, dialog);
  } catch (error) {
    return dialog.update({ body: null, error: error.message });
  }
  if (!rows.length) return finish(`No ${which} workflow matches.`);
  dialog.update({
    title: (values) => `${verb} ${plural(choose(rows, values).total, `${which} workflow`)}?`,
    body(values) {
      const { total, view } = choose(rows, values);
      const typed = { required: true, pattern: total, inputmode: "numeric" };
      return [
        h("p", {}, effect),
        view,
        total > 0 && textField("count", `Type ${total} to confirm`, typed),
      ];
    },
    confirm: (values) => choose(rows, values).total > 0 && verb,
    async submit(values) {
      await apply(action, choose(rows, values), status, dialog);
      refresh();
      return false;
    },
  });
}
