// Small pieces that several views share.

import { apps } from "./api.js";
import { h, redraw } from "./dom.js";
import { moment, relative, words } from "./format.js";
import { listUrl } from "./router.js";

export const UNFINISHED = ["PENDING", "RUNNING", "SUSPENDED", "STALLED"];
export const FINISHED = ["COMPLETED", "FAILED", "TERMINATED", "CANCELED"];

export const statusPill = (status) => h("span.pill", { "data-status": status }, words(status));

export const ago = (text) =>
  h(
    "time",
    { datetime: text, title: `${moment(Date.parse(text))}\n${text}` },
    relative(Date.parse(text)),
  );

export const when = (text, precise) =>
  h("time", { datetime: text, title: text }, moment(Date.parse(text), precise));

export const fact = (label, ...value) =>
  h("div", { key: label }, h("dt", {}, label), h("dd", {}, value));

export const card = (title, props, ...children) =>
  h("section.card", { key: title, "aria-label": title, ...props }, h("h2", {}, title), children);

/** A page's title. `back` is a link to the page above it. */
export const heading = (title, back, pill, actions) =>
  h(
    ".heading",
    {},
    h(
      ".grow",
      {},
      back && h("nav.crumbs", { "aria-label": "Breadcrumbs" }, back),
      h(".line", {}, h("h1", {}, title), pill),
    ),
    actions,
  );

/** An app's name, which leads to its workflows if this dashboard covers it. */
export const appLink = (app) =>
  apps.includes(app) ? h("a", { href: listUrl({ app }) }, app) : h("span.name", {}, app);

export const empty = (title, ...detail) =>
  h(".empty", {}, h("strong", {}, title), h("p", {}, detail));

export const select = (props, choices) =>
  h(
    "select",
    props,
    Object.entries(choices).map(([value, label]) => h("option", { value }, label)),
  );

/** Text in which `backticks` mark commands and settings. */
export const prose = (text) =>
  text.split(/`([^`]+)`/).map((part, i) => (i % 2 ? h("code", {}, part) : part));

let notice = null;
let noticeTimer;

export function notify(text) {
  notice = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => ((notice = null), redraw()), 5000);
  redraw();
}

export const noticeView = () =>
  h(".notices", { role: "status" }, notice && h(".notice", {}, notice));

/** Browsers offer the clipboard only on loopback and over TLS. */
export const copyButton = (what, text) =>
  navigator.clipboard &&
  h(
    "button.quiet",
    {
      "aria-label": `Copy ${what}`,
      onclick: () =>
        navigator.clipboard.writeText(text).then(
          () => notify(`Copied ${what}.`),
          () => notify("The browser did not allow copying."),
        ),
    },
    "Copy",
  );
