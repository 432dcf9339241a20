// Terminate and purge: which children they take along, and which parents see a child fail.

import { get, post } from "./api.js";
import { Dialog, checkField, jsonField, sample, warning } from "./dialog.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { FINISHED, notify } from "./parts.js";
import { go, listUrl } from "./router.js";

const keyOf = ({ appId, id }) => JSON.stringify([appId, id]);
const byKey = (workflows) => new Map(workflows.map((each) => [keyOf(each), each]));
const apartFrom = (workflows, ...sets) =>
  [...byKey(workflows)].filter(([key]) => !sets.some((set) => set.has(key))).map(([, one]) => one);

/** `createdAt` protects a new workflow that took the ID while the dialog was open. */
export const target = ({ id, createdAt }) => ({ id, createdAt });

export const familyOf = async (id) => ({ id, ...(await get("family", { id })) });

/** What the action does to these families, with each workflow counted once. */
export function reachOf(action, families, { recursive, force }) {
  const ends = action === "terminate";
  const applies = ({ finished, stalled, descendants }) =>
    ends
      ? !finished
      : force || ((finished || stalled) && (!recursive || descendants.every((d) => d.finished)));
  const taken = families.filter(applies);
  const own = byKey(taken);
  const below = taken.flatMap((family) => family.descendants);
  const concerned = apartFrom(
    below.filter((child) => (ends ? !child.finished : child.started)),
    own,
  );
  const children = recursive ? concerned : [];
  const waiting = taken.flatMap((family) => family.waitingParent ?? []);
  return {
    taken,
    refused: families.filter((family) => !applies(family)),
    children,
    spared: recursive ? [] : concerned,
    parents: apartFrom(waiting, own, byKey(children)),
    total: taken.length + children.length,
    complete: taken.every((family) => family.complete),
  };
}

const ids = (workflows) => sample(workflows.map(({ id }) => h("code", {}, id)));
const childrenIn = (workflows) => plural(workflows.length, "child workflow");

export const reachView = (action, { children, spared, parents, complete }) => [
  children.length > 0 &&
    h(
      "div",
      { key: "children" },
      h("p", {}, `It also ${action}s ${childrenIn(children)}:`),
      ids(children),
    ),
  spared.length > 0 &&
    h(
      "p",
      { key: "spared" },
      `It ${action === "terminate" ? "leaves running" : "keeps"} ${childrenIn(spared)}.`,
    ),
  parents.length > 0 &&
    warning(
      "parents",
      h("strong", {}, `${plural(parents.length, "parent")} will see a child fail`),
      ", and will fail too unless the code handles that:",
      ids(parents),
    ),
  !complete && warning("partial", "An app does not answer, so there may be more children."),
];

/** A workflow whose family cannot be read can still be ended. */
async function confirmEnding(action, instance, { verb, effect, fields, submit }) {
  const dialog = new Dialog({
    title: `${verb} this workflow?`,
    body: [effect, h("p.muted", { key: "counting" }, "Counting what this affects…")],
    values: { recursive: "on" },
    danger: true,
    submit,
  });
  const family = await familyOf(instance.id).catch((error) => ({ error }));
  function reach(values) {
    if (family.error)
      return warning("uncounted", `Its relatives could not be counted. ${family.error.message}`);
    const found = reachOf(action, [family], values);
    if (found.taken.length) return reachView(action, found);
    const running = family.descendants.filter((child) => !child.finished);
    return warning(
      "refused",
      action === "terminate"
        ? "It has finished meanwhile."
        : family.finished || family.stalled
          ? `This is refused unless you force it, because ${childrenIn(running)} must finish first.`
          : "This is refused unless you force it, because it has not finished.",
    );
  }
  dialog.update({
    title(values) {
      const total = family.error ? 1 : reachOf(action, [family], values).total;
      return `${verb} ${total > 1 ? plural(total, "workflow") : "this workflow"}?`;
    },
    body: (values) => [
      effect,
      reach(values),
      fields(family),
      // It stays for a workflow that has none, since that may start one at any moment.
      checkField("recursive", `${verb} its children too`, true),
    ],
    confirm: verb,
  });
}

export const terminate = (instance, done) =>
  confirmEnding("terminate", instance, {
    verb: "Terminate",
    effect: h(
      "p",
      {},
      h("code", {}, instance.id),
      " ends for good, and none of its clean-up code runs. Activities that are running are not interrupted.",
    ),
    fields: (family) =>
      jsonField(
        "output",
        "Output",
        family.waitingParent ? "Optional. The parent's error quotes it as the reason." : "Optional.",
      ),
    async submit({ output, recursive }) {
      // By ID alone, or one that keeps continuing as new could never be stopped.
      await post("terminate", { id: instance.id, output, recursive: !!recursive });
      done("Terminated it.");
    },
  });

export const purge = (instance) =>
  confirmEnding("purge", instance, {
    verb: "Purge",
    effect: h(
      "p",
      {},
      "This deletes ",
      h("code", {}, instance.id),
      " with its history and payloads. It cannot be undone.",
    ),
    fields: ({ error, complete, descendants }) =>
      (!FINISHED.includes(instance.status) ||
        error ||
        !complete ||
        descendants.some((child) => !child.finished)) &&
      checkField("force", "Force it, even for what has not finished", false),
    async submit({ recursive, force }) {
      const { purged } = await post("purge", {
        ...target(instance),
        recursive: !!recursive,
        force: !!force,
      });
      notify(`Purged ${plural(purged, "workflow")}.`);
      go(listUrl(), { replace: true });
    },
  });
