// Maps time to the width of the timeline. Next to a day's wait a 50 ms activity would vanish,
// so the few stretches that dwarf everything else can be folded to a fixed width.

import { clock, day } from "./format.js";

const MOST_FOLDS = 5;
const SHORTEST_FOLD_MS = 3000;
const FOLD_SHARE = 0.13;
const [SECOND, MINUTE, HOUR, DAY] = [1e3, 60e3, 3600e3, 86400e3];
const TICK_STEPS = [
  ...[1, 2, 5, 10, 20, 50, 100, 200, 500],
  ...[SECOND, MINUTE].flatMap((unit) => [1, 2, 5, 10, 15, 30].map((n) => n * unit)),
  ...[1, 2, 3, 6, 12].map((n) => n * HOUR),
  ...[1, 2, 7, 14, 30, 90, 365, 3650].map((n) => n * DAY),
];

/** A slow activity is never folded, since showing it up is what the timeline is for. */
function idleStretches(times, spans) {
  const gaps = [];
  for (let i = 1; i < times.length; i++) {
    if (times[i] - times[i - 1] >= SHORTEST_FOLD_MS)
      gaps.push({ from: times[i - 1], to: times[i] });
  }
  const activities = spans.filter((span) => span.opened.type === "taskScheduled");
  const isIdle = ({ from, to }) =>
    !activities.some((span) => span.start <= from && (span.end ?? to) >= to);
  const longest = gaps
    .sort((a, b) => b.to - b.from - (a.to - a.from))
    .slice(0, MOST_FOLDS)
    .filter(isIdle);
  let [rest, folds] = [times.at(-1) - times[0], 0];
  longest.forEach(({ from, to }, index) => {
    rest -= to - from;
    const helps = spans.some((span) => span.end > span.start && span.end - span.start <= rest);
    if (helps && to - from > 2 * rest) folds = index + 1;
  });
  return longest.slice(0, folds).sort((a, b) => a.from - b.from);
}

export function axisOf(steps, now, folding) {
  const spans = steps.flatMap((step) => [...step.spans, ...step.pauses]);
  const times = Float64Array.from(
    spans.flatMap((span) => [span.start, span.end ?? Math.max(now, span.start)]),
  ).sort();
  const [first, last] = [times[0], times.at(-1)];
  const folds = folding ? idleStretches(times, spans) : [];
  const busy = Math.max(
    folds.reduce((sum, fold) => sum - (fold.to - fold.from), last - first),
    1,
  );
  const perMs = (1 - folds.length * FOLD_SHARE) / busy;

  /** From 0 to 1. */
  function place(at) {
    let x = (at - first) * perMs;
    for (const { from, to } of folds) {
      const inside = Math.max(Math.min(at, to) - from, 0);
      x += inside * (FOLD_SHARE / (to - from) - perMs);
    }
    return x;
  }

  /** Round times of day, at least `apart` from each other, whose labels stay clear of the folds. */
  function ticks(apart) {
    const step = TICK_STEPS.find((ms) => ms * perMs >= apart) ?? TICK_STEPS.at(-1);
    const zone = new Date(first).getTimezoneOffset() * MINUTE;
    const label = (at) =>
      step >= DAY
        ? day(at)
        : step >= MINUTE
          ? `${last - first > DAY ? `${day(at)} ` : ""}${clock(at).slice(0, 5)}`
          : clock(at, step < SECOND);
    const edges = [first, ...folds.flatMap(({ from, to }) => [from, to]), last];
    const found = [];
    for (let i = 0; i < edges.length; i += 2) {
      const end = i + 2 < edges.length ? place(edges[i + 1]) : 1;
      for (
        let at = Math.ceil((edges[i] - zone) / step) * step + zone;
        at <= edges[i + 1];
        at += step
      ) {
        found.push({ x: place(at), label: place(at) + apart * 0.8 <= end ? label(at) : "" });
      }
    }
    return found;
  }

  return { place, ticks, folds };
}
