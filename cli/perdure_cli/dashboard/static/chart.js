// Starts and ends over time. Each series has its own scale, so that a few failures stand out.

import { h } from "./dom.js";
import { clock, count, day, duration, moment } from "./format.js";
import { listUrl } from "./router.js";

const SERIES = [
  { key: "started", label: "Started", tone: "RUNNING" },
  { key: "completed", label: "Completed", tone: "COMPLETED", status: "COMPLETED" },
  { key: "failed", label: "Failed", tone: "FAILED", status: "FAILED" },
  { key: "terminated", label: "Terminated", tone: "TERMINATED", status: "TERMINATED,CANCELED" },
];
const TICKS = [0, 0.25, 0.5, 0.75, 1];

/** The list of what a series counts from one time until just before another, or until now. */
function urlOf({ status }, name, from, until) {
  const time = status ? "ended" : "created";
  const last = until && new Date(until - 1).toISOString().replace("Z", "999Z");
  return listUrl({ status, name, [`${time}After`]: from, [`${time}Before`]: last });
}

export function chartView({ from, stepSeconds, intervals }, name) {
  const [start, step] = [Date.parse(from), stepSeconds * 1000];
  const length = step * intervals.length;
  const linkTo = (series, { from }) => urlOf(series, name, from, Date.parse(from) + step);
  const label = (interval) => moment(Date.parse(interval.from));
  const tick = (at) => (length > 2 * 86400e3 ? day(at) : clock(at).slice(0, 5));

  function row(series) {
    const values = intervals.map((interval) => interval[series.key]);
    const [sum, most] = [values.reduce((a, b) => a + b), Math.max(...values)];
    if (!sum && series.key === "terminated") return null;
    const peak = `at most ${count(most)} in ${duration(step)}`;
    const bar = (value, n) =>
      value
        ? h(
            "a",
            {
              href: linkTo(series, intervals[n]),
              title: `${count(value)} ${series.key} from ${label(intervals[n])}`,
              tabindex: -1,
            },
            h("span", { style: `height: ${(100 * value) / most}%` }),
          )
        : h("span");
    const told = sum ? `${peak}, from ${label(intervals[values.indexOf(most)])}` : "none";
    return h(
      ".series",
      { key: series.key, "data-status": series.tone },
      h(
        "a.sum",
        { href: urlOf(series, name, from), class: sum ? "" : "zero" },
        h("span.label", {}, series.label),
        " ",
        h("span.number", {}, count(sum)),
      ),
      h(".columns-over-time", { role: "img", "aria-label": `${series.label}: ${told}` }, values.map(bar)),
      h("small.peak", { "aria-hidden": true }, sum > 0 && peak),
    );
  }

  const cell = (series, interval) => {
    const value = interval[series.key];
    return h("td", {}, value ? h("a", { href: linkTo(series, interval) }, count(value)) : "0");
  };
  const line = (interval) =>
    h(
      "tr",
      { key: interval.from },
      h("th", { scope: "row" }, label(interval)),
      SERIES.map((series) => cell(series, interval)),
    );
  const busy = intervals.filter((interval) => SERIES.some(({ key }) => interval[key]));
  const headings = ["From", ...SERIES.map((series) => series.label)];
  return [
    SERIES.map(row),
    h(
      ".time-axis",
      { "aria-hidden": true },
      TICKS.map((share) => h("small", {}, tick(start + share * length))),
    ),
    busy.length > 0 &&
      h(
        "details.figures",
        {},
        h("summary.muted", {}, "Show as a table"),
        h(
          "table",
          {},
          h(
            "thead",
            {},
            h(
              "tr",
              {},
              headings.map((heading) => h("th", { scope: "col" }, heading)),
            ),
          ),
          h("tbody", {}, busy.toReversed().map(line)),
        ),
      ),
  ];
}
