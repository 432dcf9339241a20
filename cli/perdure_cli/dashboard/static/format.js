// Numbers, sizes and times as people read them. Times are milliseconds, in the browser's zone.

const numbers = new Intl.NumberFormat("en-US");
const days = new Intl.DateTimeFormat("en-US", { month: "short", day: "numeric" });
const pad = (number, width = 2) => String(number).padStart(width, "0");

export const count = (number) => numbers.format(number);
export const plural = (number, one, many = `${one}s`) =>
  `${count(number)} ${number === 1 ? one : many}`;
export const percent = (ratio) =>
  ratio > 0 && ratio < 0.01 ? "<1%" : `${Math.round(ratio * 100)}%`;
export const words = (constant) =>
  constant[0] + constant.slice(1).toLowerCase().replaceAll("_", " ");

/** A row's error. Some SDKs begin it with the ID, which would crowd out the cause. */
export const errorOf = ({ id, failureMessage: message }) =>
  message?.startsWith(`${id}: `) ? message.slice(id.length + 2) : message;

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), 3);
  return `${+(size / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export function duration(ms) {
  if (ms < 1000) return `${Math.max(Math.floor(ms), 0)} ms`;
  if (ms < 10000) return `${Math.floor(ms / 100) / 10} s`;
  const seconds = Math.floor(ms / 1000);
  if (seconds < 60) return `${seconds} s`;
  const [big, bigName, small, smallName] =
    seconds < 3600
      ? [60, "min", 1, "s"]
      : seconds < 86400
        ? [3600, "h", 60, "min"]
        : [86400, "d", 3600, "h"];
  const rest = Math.floor((seconds % big) / small);
  return `${count(Math.floor(seconds / big))} ${bigName}${rest ? ` ${rest} ${smallName}` : ""}`;
}

/** Coarser than `duration`, so that a page of them is not always changing. */
export function relative(at) {
  const ms = Date.now() - at;
  if (Math.abs(ms) < 1000) return "just now";
  const length = duration(Math.floor(Math.abs(ms) / 1000) * 1000);
  return ms < 0 ? `in ${length}` : `${length.split(" ", 2).join(" ")} ago`;
}

export const day = (at) => days.format(at);

export function clock(at, precise = false) {
  const date = new Date(at);
  const time = `${pad(date.getHours())}:${pad(date.getMinutes())}:${pad(date.getSeconds())}`;
  return precise ? `${time}.${pad(date.getMilliseconds(), 3)}` : time;
}

export function moment(at, precise = false) {
  const year = new Date(at).getFullYear();
  return `${day(at)}${year === new Date().getFullYear() ? "" : ` ${year}`}, ${clock(at, precise)}`;
}
