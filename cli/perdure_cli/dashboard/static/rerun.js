// Reruns one workflow, and first shows the sidecar's plan: what is kept, and what runs again.

import { get, post } from "./api.js";
import { Dialog, jsonField, labelled, textField, warning } from "./dialog.js";
import { h } from "./dom.js";
import { target } from "./ending.js";
import { count, plural } from "./format.js";
import { FINISHED } from "./parts.js";
import { go, instanceUrl } from "./router.js";
import { canRerunFrom } from "./steps.js";

/** The menu offers the latest steps. Each earlier one has its own button on the timeline. */
const MOST_CHOICES = 200;
const KINDS = { child: "child workflow", event: "wait for" };

export const canRerun = (instance) => FINISHED.includes(instance.status) && !instance.parentId;

export const stepName = ({ kind, name }) => [KINDS[kind] ?? kind, name && [" ", h("code", {}, name)]];

export const rerunLinks = (links) =>
  links.map(({ id }, index) => [index > 0 && ", ", h("a.id", { href: instanceUrl(id) }, id)]);

const line = (step) =>
  h(
    "li",
    { "data-state": step.outcome },
    stepName(step),
    step.count > 1 && ` ×${count(step.count)}`,
    " ",
    h("span.tag.state", {}, step.outcome),
  );

const section = (title, { steps, more }) =>
  steps.length > 0 &&
  h(
    "section.plan",
    { key: title, "aria-label": title },
    h("h3", {}, title),
    h("ul", {}, steps.map(line), more > 0 && h("li.muted", {}, `and ${count(more)} more`)),
  );

const completed = ({ steps }) => steps.some((step) => step.outcome === "completed");

/** What the lists of steps do not show, for one plan or for many. */
export const planWarnings = (plans) => [
  plans.some(({ kept, later }) => completed(kept) && completed(later)) &&
    warning(
      "undone",
      h("strong", {}, "What was undone stays undone. "),
      "If a later step refunded a charge, the rerun goes on as if it were paid, and may refund it again. ",
      "To charge again, begin at the charge.",
    ),
  plans.some(({ repeats }) => repeats.steps.some((step) => step.kind === "child")) &&
    warning(
      "afresh",
      h("strong", {}, "A child workflow starts from its beginning, "),
      "so it repeats the steps that it completed.",
    ),
];

function planView(plan, instance) {
  const { from, failed, doubtful, kept, alongside, later } = plan;
  if (!from)
    return (
      instance.status === "FAILED" &&
      warning("none", "No step failed: the workflow's own code did. Choose where to begin.")
    );
  return [
    failed &&
      failed.name !== from.name &&
      h("p", { key: "failed" }, "The step that failed is the ", stepName(failed), "."),
    doubtful &&
      warning(
        "doubtful",
        "The workflow's error does not quote that of any step, so its own code may be at fault.",
      ),
    section("Runs again", { ...alongside, steps: [from, ...alongside.steps] }),
    section("Runs again if the code reaches it", later),
    section("Kept, and not run again", kept),
    planWarnings([plan]),
  ];
}

/** Without an `eventId`, the sidecar proposes the step that failed. */
export function rerun(instance, steps, eventId) {
  const choices = new Map(
    steps
      .filter((step) => canRerunFrom(step.spans[0].opened))
      .slice(-MOST_CHOICES)
      .map((step) => [step.spans[0].opened.eventId, step.name]),
  );
  let plan = null;
  let asked;

  async function choose(chosen) {
    [plan, asked] = [null, chosen];
    dialog.update({ error: null });
    try {
      const found = await get("rerun-plan", { id: instance.id, eventId: chosen });
      if (asked !== chosen) return;
      [plan, asked] = [found, found.from?.eventId];
      if (found.from && !choices.has(asked)) choices.set(asked, found.from.name || "Timer");
      dialog.update();
    } catch (error) {
      if (asked === chosen) dialog.update({ error: error.message });
    }
  }

  const menu = () =>
    h(
      "select",
      {
        value: choices.has(asked) ? asked : "",
        onchange: ({ target: { value } }) => choose(Number(value)),
      },
      h("option", { value: "", disabled: true }, "Choose a step"),
      [...choices]
        .sort(([one], [other]) => one - other)
        .map(([id, name]) => h("option", { key: id, value: id }, `Event ${id}: ${name}`)),
    );

  const dialog = new Dialog({
    title: "Rerun this workflow?",
    body: () => [
      h(
        "p",
        {},
        ["This starts one new workflow from the history of ", h("code", {}, instance.id)],
        ". Nothing that the first one did is undone.",
      ),
      plan?.reruns.length > 0 &&
        warning(
          "before",
          h("strong", {}, `It has ${plural(plan.reruns.length, "rerun")} already: `),
          rerunLinks(plan.reruns),
          ". Another one repeats the same steps.",
        ),
      labelled("Begin at", null, menu()),
      plan && planView(plan, instance),
      textField("newId", "New instance ID", { placeholder: "Generated if empty" }),
      !["timer", "event"].includes(plan?.from?.kind) &&
        jsonField("input", "New input for this step", "Leave it empty to keep the input."),
    ],
    confirm: () => plan?.from && "Rerun",
    async submit({ newId, input }) {
      const { id } = await post("rerun", {
        ...target(instance),
        eventId: plan.from.eventId,
        newId: newId?.trim(),
        input,
        // A rerun that was not shown, such as one whose reply was lost, refuses this one.
        once: !plan.reruns.length,
      });
      go(instanceUrl(id));
    },
  });
  choose(eventId);
}
