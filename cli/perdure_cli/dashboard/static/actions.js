// What can be done to one workflow. Each action asks first.

import { post } from "./api.js";
import { Dialog, checkField, jsonField, textField } from "./dialog.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { FINISHED, notify } from "./parts.js";
import { go, instanceUrl, listUrl } from "./router.js";

const named = (instance) => h("code", {}, instance.id);

export function start(names) {
  new Dialog({
    title: "Start a workflow",
    body: [
      textField("name", "Workflow name", { required: true, list: "known-names" }),
      h(
        "datalist",
        { id: "known-names" },
        names.map((value) => h("option", { value })),
      ),
      textField("id", "Instance ID", {
        placeholder: "Generated if empty",
        hint: "A finished workflow with this ID is replaced.",
      }),
      jsonField("input", "Input"),
    ],
    confirm: "Start",
    submit: async (values) => go(instanceUrl((await post("start", values)).id)),
  });
}

export function raiseEvent(instance, done, name) {
  new Dialog({
    title: "Raise an event",
    body: [
      h("p", {}, "It goes to ", named(instance), ", which keeps it until it waits for that name."),
      textField("name", "Event name", { required: true, value: name }),
      jsonField("input", "Data"),
    ],
    confirm: "Raise event",
    submit: async (values) => {
      await post("raise-event", { id: instance.id, ...values });
      done(`Raised ${values.name}.`);
    },
  });
}

function suspend(instance, done) {
  new Dialog({
    title: "Suspend this workflow?",
    body: [
      h(
        "p",
        {},
        named(instance),
        " takes no further step until it is resumed. Running activities finish, and their results are kept.",
      ),
      textField("reason", "Reason", { placeholder: "Optional" }),
    ],
    confirm: "Suspend",
    submit: async (values) => {
      await post("suspend", { id: instance.id, ...values });
      done("Asked it to suspend.");
    },
  });
}

function resume(instance, done) {
  new Dialog({
    title: "Resume this workflow?",
    body: [
      h("p", {}, named(instance), " goes on with whatever arrived while it was suspended."),
      textField("reason", "Reason", { placeholder: "Optional" }),
    ],
    confirm: "Resume",
    submit: async (values) => {
      await post("resume", { id: instance.id, ...values });
      done("Asked it to resume.");
    },
  });
}

/** `createdAt` protects a new workflow that took the ID while the dialog was open. */
export const target = ({ id, createdAt }) => ({ id, createdAt });

function terminate(instance, done) {
  new Dialog({
    title: "Terminate this workflow?",
    body: [
      h(
        "p",
        {},
        named(instance),
        " ends for good, and none of its clean-up code runs. Activities that are running are not interrupted.",
      ),
      jsonField("output", "Output", "Optional."),
      checkField("recursive", "Terminate its children too", true),
    ],
    confirm: "Terminate",
    danger: true,
    submit: async ({ output, recursive }) => {
      // By ID alone, or one that keeps continuing as new could never be stopped.
      await post("terminate", { id: instance.id, output, recursive: !!recursive });
      done("Asked it to terminate.");
    },
  });
}

function purge(instance) {
  const unfinished = !FINISHED.includes(instance.status);
  new Dialog({
    title: "Purge this workflow?",
    body: [
      h(
        "p",
        {},
        "This deletes ",
        named(instance),
        " with its history and payloads. It cannot be undone.",
      ),
      checkField("recursive", "Purge its children too", true),
      unfinished && checkField("force", "Force it, although it has not finished", false),
    ],
    confirm: "Purge",
    danger: true,
    submit: async ({ recursive, force }) => {
      const { purged } = await post("purge", {
        ...target(instance),
        recursive: !!recursive,
        force: !!force,
      });
      notify(`Purged ${plural(purged, "workflow")}.`);
      go(listUrl(), { replace: true });
    },
  });
}

export const canRerun = (instance) => FINISHED.includes(instance.status) && !instance.parentId;

/** `event` is the one that scheduled an activity, a timer or a child. */
export function rerun(instance, event) {
  new Dialog({
    title: "Rerun from this step?",
    body: [
      h(
        "p",
        {},
        ["A new workflow keeps the results that ", named(instance), " had before "],
        [
          h("code", {}, event.name || "the timer"),
          ` (event ${event.eventId}), and runs everything from there again.`,
        ],
      ),
      textField("newId", "New instance ID", { placeholder: "Generated if empty" }),
      event.type !== "timerCreated" &&
        jsonField("input", "New input for this step", "Leave it empty to keep the input."),
    ],
    confirm: "Rerun",
    submit: async (values) => {
      go(
        instanceUrl(
          (await post("rerun", { id: instance.id, eventId: event.eventId, ...values })).id,
        ),
      );
    },
  });
}

export function actionButtons(instance, { done, awaited, rerunFrom }) {
  const button = (label, onclick, kind) => h("button", { key: label, class: kind, onclick }, label);
  const unfinished = !FINISHED.includes(instance.status);
  return h(
    ".actions",
    { role: "group", "aria-label": "Actions" },
    unfinished && [
      button("Raise event", () => raiseEvent(instance, done, awaited)),
      instance.status === "SUSPENDED"
        ? button("Resume", () => resume(instance, done))
        : button("Suspend", () => suspend(instance, done)),
      button("Terminate", () => terminate(instance, done), "risky"),
    ],
    canRerun(instance) && rerunFrom && button("Rerun", () => rerun(instance, rerunFrom)),
    button("Purge", () => purge(instance), "risky"),
  );
}
