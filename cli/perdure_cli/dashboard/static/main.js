// The frame around the two pages: which app this is, its workers, and whether the data is live.

import { start } from "./actions.js";
import { app, apps, get } from "./api.js";
import { h, mount, redraw } from "./dom.js";
import { clock, plural } from "./format.js";
import { InstancePage } from "./instance.js";
import { ListPage } from "./list.js";
import { noticeView } from "./parts.js";
import { Poll } from "./poll.js";
import { listUrl, params, route } from "./router.js";

/** A sidecar that hangs for this long is shown as offline. */
const SILENCE_MS = 10000;

let overview = null;
let heardAt = null;
let page = null;

const poll = new Poll(async () => {
  if (!apps.length) apps.push(...(await get("apps", {}, AbortSignal.timeout(SILENCE_MS))));
  overview = await get("overview", {}, AbortSignal.timeout(SILENCE_MS));
  heardAt = Date.now();
});

const list = new ListPage();

route(() => {
  const id = location.pathname === "/instance" ? params().id : undefined;
  page?.poll.stop();
  document.querySelector("dialog")?.close(); // It was about the page that was left.
  page = id ? new InstancePage(id) : list;
  if (page === list) list.arrive();
  redraw();
});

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
        location.assign(listUrl({ app: chosen }));
      },
    },
    apps.map((name) => h("option", { value: name }, name)),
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
    h("span.grow"),
    overview &&
      !outage &&
      h(
        "span.signal",
        { class: overview.workers ? "good" : "warn" },
        overview.workers ? plural(overview.workers, "worker") : "No worker",
      ),
    (overview || outage) &&
      h("span.signal", { class: outage ? "bad" : "good" }, outage ? "Offline" : "Live"),
    h("button.primary", { onclick: () => start(page.names) }, "Start workflow"),
  );

mount(document.getElementById("app"), () => {
  const outage = poll.error ?? (page.poll.error?.outage ? page.poll.error : null);
  document.title = [page.title, overview?.appId, "Perdure"].filter(Boolean).join(" · ");
  const age = heardAt ? ` What you see is from ${clock(heardAt)}.` : "";
  return [
    h(
      ".frame",
      {},
      header(outage),
      outage &&
        h(".outage", { role: "alert" }, h("strong", {}, outage.message), age, " Still trying."),
    ),
    h("main", { key: page.id ?? "" }, page.view(overview)),
    noticeView(),
  ];
});
