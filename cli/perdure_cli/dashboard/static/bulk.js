// Terminates or purges what a filter matches. It lists them first, and acts on exactly that list.

import { target } from "./actions.js";
import { get, post } from "./api.js";
import { Dialog, checkField, textField } from "./dialog.js";
import { h } from "./dom.js";
import { statusesIn } from "./filters.js";
import { count, plural } from "./format.js";
import { FINISHED, UNFINISHED } from "./parts.js";

const MOST = 10000;
const AT_ONCE = 4;
const SAMPLE = 5;

const KINDS = {
  terminate: {
    verb: "Terminate",
    past: "Terminated",
    which: "unfinished",
    statuses: UNFINISHED,
    effect: "They end for good, and none of their clean-up code runs.",
  },
  purge: {
    verb: "Purge",
    past: "Purged",
    which: "finished",
    statuses: FINISHED,
    effect: "Their histories and payloads are deleted. It cannot be undone.",
  },
};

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

const sample = (lines) =>
  h(
    "ul.sample",
    {},
    lines.slice(0, SAMPLE).map((line) => h("li", {}, line)),
    lines.length > SAMPLE && h("li.muted", {}, `and ${count(lines.length - SAMPLE)} more`),
  );

/** A parent that outlived its child would retry it, or run its code for a failure. */
function* parentsFirst(rows) {
  while (rows.length) {
    const ids = new Set(rows.map((row) => row.id));
    const roots = rows.filter((row) => !ids.has(row.parentId));
    yield roots.length ? roots : rows; // Reused IDs can make a cycle.
    rows = roots.length ? rows.filter((row) => ids.has(row.parentId)) : [];
  }
}

async function apply(action, rows, options, dialog) {
  const refusals = [];
  const done = new Set();
  let [gone, outage] = [0, false];
  const report = () => [
    h("progress", { max: rows.length, value: done.size + gone + refusals.length }),
    h(
      "p",
      {},
      `${KINDS[action].past} ${count(done.size)} of ${count(rows.length)}.`,
      gone > 0 && ` ${count(gone)} no longer needed it.`,
    ),
    refusals.length > 0 && h(".problem", {}, sample(refusals)),
  ];
  async function work(queue) {
    for (const row of queue) {
      if (!dialog.open || outage) return;
      try {
        await post(action, { ...target(row), ...options });
        done.add(row.id);
      } catch (error) {
        const needless = error.status === 404 || error.code === "ERR_INSTANCE_FINISHED";
        if (needless && options.recursive && done.has(row.parentId)) done.add(row.id);
        else if (needless) gone += 1;
        else refusals.push(`${row.id}: ${error.message}`);
        outage ||= error.outage;
      }
      dialog.update({ body: report() });
    }
  }
  dialog.update({
    title: `${KINDS[action].verb} ${plural(rows.length, "workflow")}`,
    body: report(),
    confirm: null,
    cancel: "Stop",
  });
  for (const generation of parentsFirst(rows)) {
    const queue = generation.values();
    await Promise.all(Array.from({ length: AT_ONCE }, () => work(queue)));
  }
  dialog.update({ cancel: "Close" });
}

export async function bulk(action, filters, refresh) {
  const { verb, which, effect } = KINDS[action];
  const dialog = new Dialog({
    title: `${verb} matching workflows`,
    body: h("p", {}, "Finding them…"),
    danger: true,
  });
  const status = statusesFor(action, filters).join(",");
  let rows;
  try {
    rows = await matching({ ...filters, status }, dialog);
  } catch (error) {
    return dialog.update({ body: null, error: error.message });
  }
  if (!rows.length || rows.length > MOST) {
    const tooMany = `More than ${count(MOST)} match. Narrow the filter, or use “perdure workflow ${action}”.`;
    return dialog.update({
      body: h("p", {}, rows.length ? tooMany : `No ${which} workflow matches.`),
      cancel: "Close",
    });
  }
  dialog.update({
    title: `${verb} ${plural(rows.length, `${which} workflow`)}?`,
    body: [
      h("p", {}, effect),
      sample(rows.map((row) => [h("code", {}, row.id), " ", h("span.muted", {}, row.name)])),
      checkField("recursive", `${verb} their children too, even those that do not match`, true),
      textField("count", `Type ${rows.length} to confirm`, {
        required: true,
        pattern: rows.length,
        inputmode: "numeric",
      }),
    ],
    confirm: verb,
    submit: async ({ recursive }) => {
      await apply(action, rows, { status, recursive: !!recursive }, dialog);
      refresh();
      return false;
    },
  });
}
