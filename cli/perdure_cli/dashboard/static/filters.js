// The list's filters, which live in the URL: the counts by status, and the form under them.

import { h } from "./dom.js";
import { count, moment, words } from "./format.js";
import { UNFINISHED, select } from "./parts.js";
import { go, listUrl, params } from "./router.js";

const NAMES = [
  "status",
  "name",
  "idPrefix",
  "parent",
  "stallReason",
  "createdAfter",
  "createdBefore",
  "age",
  "endedAfter",
  "endedBefore",
  "ended",
  "cause",
  "sort",
];
const STATUSES = [
  "RUNNING",
  "PENDING",
  "SUSPENDED",
  "STALLED",
  "FAILED",
  "COMPLETED",
  "TERMINATED",
  "CANCELED",
];
const AGES = {
  "": "at any time",
  "<15m": "in the last 15 minutes",
  "<1h": "in the last hour",
  "<1d": "in the last 24 hours",
  "<7d": "in the last 7 days",
  ">1h": "over an hour ago",
  ">1d": "over a day ago",
  ">7d": "over 7 days ago",
  ">30d": "over 30 days ago",
};
const UNIT_MS = { m: 60e3, h: 3600e3, d: 86400e3 };
const NO_END = { ended: null, endedAfter: null, endedBefore: null, sort: null };
const TYPING_PAUSE_MS = 250;

export const currentFilters = () =>
  Object.fromEntries(
    Object.entries(params()).filter(([name, value]) => NAMES.includes(name) && value),
  );

/** An age becomes an instant only now, so that a link to "the last hour" stays true. */
export const apiFilters = ({ age, ended, ...filters }) =>
  withAge(withAge(filters, "created", age), "ended", ended);

function withAge(filters, time, age) {
  if (!age) return filters;
  // Ignoring either mistake would widen what a bulk action takes.
  if (!Object.hasOwn(AGES, age))
    throw new Error(`“${age}” is not an age. Use one of${Object.keys(AGES).join(" ")}.`);
  const bound = time + (age[0] === "<" ? "After" : "Before");
  if (filters[bound]) throw new Error(`The age and ${bound} set the same bound. Remove one.`);
  const edge = new Date(Date.now() - age.slice(1, -1) * UNIT_MS[age.at(-1)]).toISOString();
  return { ...filters, [bound]: edge };
}

/** Read as the API reads them. */
export const statusesIn = (text) => text?.split(",").map((each) => each.trim().toUpperCase()) ?? [];

/** As the API chooses. */
export const sortOf = ({ sort, ended, endedAfter, endedBefore }) =>
  sort ?? (ended || endedAfter || endedBefore ? "ended" : "created");

/** An order alone is no filter. */
export const isFiltered = () => Object.keys(currentFilters()).some((name) => name !== "sort");

export const causeText = ({ errorType, step }) => [
  h("bdi", {}, errorType || "An error"),
  step && [" in ", h("bdi", {}, step)],
];

export const urlWith = (changes) => listUrl({ ...currentFilters(), ...changes });

export function countsView(counts) {
  const { status, stallReason } = currentFilters();
  const chosen = statusesIn(status);
  const tile = (value, label, number, current) =>
    h(
      "a.tile",
      {
        key: label,
        href: urlWith({
          status: current ? null : value,
          stallReason: null,
          cause: null,
          ...(UNFINISHED.includes(value) && NO_END),
        }),
        "data-status": value,
        "aria-current": current,
        class: number ? "" : "zero",
      },
      h("span.label", {}, label),
      h("span.number", {}, counts ? count(number) : "–"),
    );
  const byStatus = counts?.byStatus ?? {};
  const reasons = Object.entries(counts?.byStallReason ?? {}).filter(([, number]) => number);
  return [
    h(
      "nav.tiles",
      { "aria-label": "Counts by status" },
      tile(
        null,
        "All",
        Object.values(byStatus).reduce((sum, number) => sum + number, 0),
        !status && !stallReason,
      ),
      STATUSES.filter((each) => each !== "CANCELED" || byStatus[each]).map((each) =>
        tile(each, words(each), byStatus[each], chosen.includes(each)),
      ),
    ),
    reasons.length > 0 &&
      h(
        "p.reasons",
        {},
        h("span.muted", {}, "Stalled because of"),
        reasons.map(([reason, number]) =>
          h(
            "a.chip",
            {
              key: reason,
              href: urlWith({ status: "STALLED", stallReason: reason, cause: null, ...NO_END }),
              "aria-current": reason === stallReason,
            },
            words(reason),
            h("b", {}, count(number)),
          ),
        ),
      ),
  ];
}

let typing;

/** `cause` describes the one that is filtered by, once that is known. */
export function filterForm(names, cause) {
  const filters = currentFilters();
  const apply = (form) => {
    clearTimeout(typing);
    if (form.isConnected) go(urlWith(Object.fromEntries(new FormData(form))), { replace: true });
  };
  const oninput = ({ currentTarget: form }) => {
    clearTimeout(typing);
    typing = setTimeout(() => apply(form), TYPING_PAUSE_MS);
  };
  const input = (name, label, more) =>
    h("input", {
      key: name,
      type: "search",
      name,
      placeholder: label,
      "aria-label": label,
      value: filters[name],
      autocomplete: "off",
      spellcheck: "false",
      ...more,
    });
  const chip = (name, ...text) =>
    h("a.chip", { key: name, href: urlWith({ [name]: null }), title: "Remove" }, text, " ×");
  const bound = (name, label) =>
    Date.parse(filters[name]) > 0 && chip(name, `${label} ${moment(Date.parse(filters[name]))}`);
  const age = (name, label) =>
    select(
      { key: name, name, "aria-label": label, value: filters[name] },
      Object.fromEntries(Object.entries(AGES).map(([value, text]) => [value, `${label} ${text}`])),
    );
  return h(
    "form.filters",
    { role: "search", oninput, onsubmit: (event) => event.preventDefault() },
    input("idPrefix", "ID begins with"),
    input("name", "Workflow name", { list: "listed-names" }),
    h(
      "datalist",
      { id: "listed-names" },
      names.map((value) => h("option", { value })),
    ),
    input("parent", "Parent ID"),
    age("age", "Created"),
    age("ended", "Ended"),
    bound("createdAfter", "Created after"),
    bound("createdBefore", "Created before"),
    bound("endedAfter", "Ended after"),
    bound("endedBefore", "Ended before"),
    filters.cause && chip("cause", cause ? causeText(cause) : "One cause of failure"),
    Object.keys(filters).length > 0 && h("a.clear", { href: listUrl() }, "Clear"),
  );
}
