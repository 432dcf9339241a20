// What can be done to a schedule. Each dialog says first what will happen.

import { post } from "./api.js";
import { Dialog } from "./dialog.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { UNFINISHED, notify, when } from "./parts.js";
import { go, pageUrl, params } from "./router.js";

const code = (text) => h("code", {}, text);
const paragraph = (...text) => h("p", {}, text);

function trigger(schedule) {
  const { workflow, targetAppId, input, lastRun, repeats, runs, status } = schedule;
  return {
    title: "Start a run now?",
    body: [
      paragraph(
        "This starts one run of ",
        code(workflow),
        targetAppId && [" in the app ", code(targetAppId)],
        input ? ", with the schedule's input. " : ", with no input. ",
        status === "PAUSED" ? "The schedule stays paused." : "The next due time stays as it is.",
      ),
      UNFINISHED.includes(lastRun?.status) &&
        h("p.advice", {}, "The last run has not finished, so the two will overlap."),
      repeats &&
        h(
          "p.advice",
          {},
          runs + 1 < repeats
            ? `It counts as run ${runs + 1} of ${repeats}.`
            : "It counts as the last run, and so completes the schedule.",
        ),
    ],
    done: ({ id }) => `Started ${id}.`,
  };
}

const pause = ({ name, nextRuns: [next] }) => ({
  title: "Pause this schedule?",
  body: [
    paragraph(code(name), " starts no run until it is resumed. Runs that have started go on."),
    paragraph(
      "The times that pass meanwhile are never run. The first of them is ",
      when(next),
      ".",
    ),
  ],
  done: () => `Paused ${name}.`,
});

const resume = ({ name, workflow }) => ({
  title: "Resume this schedule?",
  body: paragraph(
    code(name),
    " starts ",
    code(workflow),
    " again from its next due time. The times that passed during the pause are not run.",
  ),
  done: () => `Resumed ${name}.`,
});

const remove = ({ name, targetAppId, undelivered }) => ({
  title: "Delete this schedule?",
  danger: true,
  body: [
    paragraph(
      "This deletes ",
      code(name),
      " and its input, and cannot be undone. The runs that it has started are kept, and go on.",
    ),
    targetAppId &&
      undelivered.length > 0 &&
      h("p.advice", {}, `It gives up ${plural(undelivered.length, "undelivered start")}.`),
  ],
  done: () => {
    if (params().name === name) go(pageUrl("/schedules"));
    return `Deleted ${name}.`;
  },
});

const ACTIONS = {
  Trigger: { words: trigger, statuses: ["ACTIVE", "PAUSED"] },
  Pause: { words: pause, statuses: ["ACTIVE"] },
  Resume: { words: resume, statuses: ["PAUSED"] },
  Delete: { words: remove, statuses: ["ACTIVE", "PAUSED", "COMPLETED", "FAILED"] },
};

function ask(label, schedule, changed) {
  const { done, ...words } = ACTIONS[label].words(schedule);
  const submit = async () => {
    const reply = await post(`${label.toLowerCase()}-schedule`, { name: schedule.name });
    notify(done(reply));
    changed();
  };
  new Dialog({ ...words, confirm: label, submit });
}

export const scheduleButtons = (schedule, changed) =>
  h(
    ".actions",
    { role: "group", "aria-label": "Actions" },
    Object.keys(ACTIONS)
      .filter((label) => ACTIONS[label].statuses.includes(schedule.status))
      .map((label) =>
        h(
          "button",
          {
            // Resume takes the place of Pause, and so keeps the focus.
            key: label === "Resume" ? "Pause" : label,
            class: label === "Delete" ? "risky" : "",
            onclick: () => ask(label, schedule, changed),
          },
          label,
        ),
      ),
  );
