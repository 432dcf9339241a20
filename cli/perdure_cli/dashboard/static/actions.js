// What can be done to one workflow. Each action asks first.

import { post } from "./api.js";
import { Dialog, jsonField, labelled, textField } from "./dialog.js";
import { h } from "./dom.js";
import { purge, target, terminate } from "./ending.js";
import { FINISHED, select } from "./parts.js";
import { canRerun, rerun } from "./rerun.js";
import { go, instanceUrl } from "./router.js";
import { canRerunFrom } from "./steps.js";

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
    submit: async ({ name, id, input }) => {
      const started = await post("start", { name: name?.trim(), id: id?.trim(), input });
      go(instanceUrl(started.id));
    },
  });
}

export function raiseEvent(instance, done, awaited) {
  new Dialog({
    title: "Raise an event",
    body: [
      h("p", {}, "It goes to ", named(instance), ", which keeps it until it waits for that name."),
      textField("name", "Event name", { required: true, value: awaited }),
      jsonField("input", "Data"),
    ],
    confirm: "Raise event",
    submit: async ({ name: typed, input }) => {
      // A space around the name is a slip, unless the workflow's own name for it has one.
      const name = typed === awaited ? typed : typed?.trim();
      await post("raise-event", { id: instance.id, name, input });
      done(`Raised ${name}.`);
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

function retry(instance, done) {
  new Dialog({
    title: "Retry this workflow?",
    body: h(
      "p",
      {},
      named(instance),
      " tries its stalled step again now. Completed steps are not repeated. If the cause is still there, it stalls again.",
    ),
    confirm: "Retry",
    submit: async () => {
      await post("retry", target(instance));
      done("Asked it to try again.");
    },
  });
}

/** `activity` is one of the explanation's waits. */
export function resolve(instance, done, activity) {
  const outcomes = { output: "Completed, with an output", error: "Failed, with an error" };
  new Dialog({
    title: "Resolve this activity?",
    body: ({ outcome }) => [
      h(
        "p",
        {},
        ["This gives the activity ", h("code", {}, activity.name), ` (event ${activity.task}) of `],
        [named(instance), " its outcome by hand, and it is not run again. "],
        "A worker that has it is not interrupted, but its answer is dropped.",
      ),
      labelled("Outcome", null, select({ name: "outcome" }, outcomes)),
      outcome === "error"
        ? textField("error", "Error message", {
            required: true,
            pattern: ".*\\S.*",
            hint: "The workflow's retry policy applies, and may make another attempt.",
          })
        : jsonField("output", "Output", "If it is empty, the output is null."),
    ],
    confirm: "Resolve",
    submit: async ({ error, output = "null" }) => {
      const outcome = error ? { error } : { output };
      await post("resolve", { ...target(instance), task: activity.task, ...outcome });
      done(`Resolved event ${activity.task}.`);
    },
  });
}

/** Every action that the workflow's state allows. */
export function actionButtons(instance, { done, awaited, steps }) {
  const button = (label, onclick, kind) => h("button", { key: label, class: kind, onclick }, label);
  const unfinished = !FINISHED.includes(instance.status);
  const trusted = instance.stallReason !== "HISTORY_TAMPERED";
  const hasSteps = steps.some((step) => canRerunFrom(step.spans[0].opened));
  return h(
    ".actions",
    { role: "group", "aria-label": "Actions" },
    instance.status === "STALLED" && trusted && button("Retry", () => retry(instance, done)),
    unfinished &&
      trusted && [
        button("Raise event", () => raiseEvent(instance, done, awaited)),
        instance.suspended || instance.status === "SUSPENDED"
          ? button("Resume", () => resume(instance, done))
          : button("Suspend", () => suspend(instance, done)),
      ],
    unfinished && button("Terminate", () => terminate(instance, done), "risky"),
    canRerun(instance) && hasSteps && button("Rerun", () => rerun(instance, steps)),
    button("Purge", () => purge(instance), "risky"),
  );
}
