// The frame around the two pages: which app this is, its workers, and whether the data is live.

import { start } from "./actions.js";
import { get } from "./api.js";
import { h, mount, redraw } from "./dom.js";
import { clock, plural } from "./format.js";
import { InstancePage } from "./instance.js";
import { ListPage } from "./list.js";
import { noticeView } from "./parts.js";
import { Poll } from "./poll.js";
import { params, route } from "./router.js";

/** A sidecar that hangs for this long is shown as offline. */
const SILENCE_MS = 10000;

let overview = null;
let heardAt = null;
let page = null;

const poll = new Poll(async () => {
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

const header = (outage) =>
  h(
    "header.top",
    {},
    h("a.brand", { href: "/" }, h("img", { src: "/static/icon.svg", alt: "" }), "Perdure"),
    overview &&
      h(
        "span.app",
        { title: `Sidecar ${overview.version}` },
        h("span.muted", {}, overview.namespace, " / "),
        overview.appId,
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
