// The frame around the pages: the navigation, the app, its workers, and whether the data is live.

import { start } from "./actions.js";
import { app, apps, get } from "./api.js";
import { h, mount, redraw } from "./dom.js";
import { clock, plural } from "./format.js";
import { PAGES } from "./pages.js";
import { noticeView } from "./parts.js";
import { Poll } from "./poll.js";
import { listUrl, pageUrl, params, route } from "./router.js";

/** A sidecar that hangs for this long is shown as offline. */
const SILENCE_MS = 10000;

let overview = null;
let heardAt = null;
let page = null;

const poll = new Poll(async () => {
  const read = (route) => get(route, {}, AbortSignal.timeout(SILENCE_MS));
  apps.push(...(await read("apps")).filter((name) => !apps.includes(name)));
  const [own, ofApp] = await Promise.all([
    read("overview"),
    // A sidecar of an older release has only its own figures.
    read("limits").catch((error) => (error.status === 501 ? {} : Promise.reject(error))),
  ]);
  overview = { ...own, ...ofApp };
  heardAt = Date.now();
});

const entry = () => PAGES.find(({ path }) => path === location.pathname);
const home = (section) => PAGES.find((each) => each.section === section).path;
const focusOnPage = () => document.querySelector("main").focus({ preventScroll: true });

let place = null;

route(() => {
  page?.poll.stop();
  document.querySelector("dialog")?.close(); // It was about the page that was left.
  page = entry().open(params());
  const left = place;
  place = `${location.pathname} ${page.id ?? ""}`;
  redraw();
  // A change of filters keeps the focus. Another page is read from its beginning.
  if (left && left !== place) queueMicrotask(focusOnPage);
});

const navigation = () =>
  h(
    "nav.sections",
    { "aria-label": "Sections" },
    [...new Set(PAGES.map(({ section }) => section))].map((section) =>
      h(
        "a",
        {
          key: section,
          href: pageUrl(home(section)),
          "aria-current": section === entry().section ? "page" : null,
        },
        section,
      ),
    ),
  );

const switchable = () => apps.length > 1 || (apps.length && app && !apps.includes(app));

const appSwitch = () =>
  h(
    "select",
    {
      "aria-label": "App",
      value: app || apps[0],
      onchange: ({ target }) => {
        const chosen = target.value;
        target.value = app || apps[0]; // The Back button may bring this page back as it is.
        location.assign(pageUrl(home(entry().section), { app: chosen }));
      },
    },
    apps.map((name) => h("option", { value: name }, name)),
  );

const workersSignal = ({ workers, unanswered = [] }) =>
  h(
    "a.signal",
    { href: pageUrl("/limits"), class: workers && !unanswered.length ? "good" : "warn" },
    workers ? plural(workers, "worker") : "No worker",
    unanswered.length > 0 && " known",
  );

const header = (outage) =>
  h(
    "header.top",
    {},
    h("a.brand", { href: listUrl() }, h("img", { src: "/static/icon.svg", alt: "" }), "Perdure"),
    (overview || switchable()) &&
      h(
        "span.app",
        { title: overview && `Sidecar ${overview.version}` },
        overview && h("span.muted", {}, overview.namespace, " / "),
        switchable() ? appSwitch() : overview.appId,
      ),
    navigation(),
    overview && !outage && workersSignal(overview),
    (overview || outage) &&
      h("span.signal", { class: outage ? "bad" : "good" }, outage ? "Offline" : "Live"),
    h("button.primary", { onclick: () => start(page.names ?? []) }, "Start workflow"),
  );

mount(document.getElementById("app"), () => {
  const outage = poll.error ?? (page.poll.error?.outage ? page.poll.error : null);
  document.title = [page.title, overview?.appId, "Perdure"].filter(Boolean).join(" · ");
  const age = heardAt ? ` What you see is from ${clock(heardAt)}.` : "";
  return [
    h("button.skip", { onclick: focusOnPage }, "Skip to the page"),
    h(
      ".frame",
      {},
      header(outage),
      outage &&
        h(".outage", { role: "alert" }, h("strong", {}, outage.message), age, " Still trying."),
    ),
    h("main", { key: place, tabindex: -1 }, page.view(overview)),
    noticeView(),
  ];
});
