// The address bar holds what is shown, so that any view can be shared or reloaded.

import { app, queryOf } from "./api.js";

export const params = () => Object.fromEntries(new URLSearchParams(location.search));
export const pageUrl = (path, more) => path + queryOf({ app, ...more });
export const listUrl = (filters) => pageUrl("/", filters);
export const instanceUrl = (id, more) => pageUrl("/instance", { id, ...more });

let arrived = () => {};

export function go(url, { replace = false, state = null } = {}) {
  history[replace ? "replaceState" : "pushState"](state, "", url);
  if (!replace) scrollTo(0, 0);
  arrived();
}

export function route(onArrival) {
  arrived = onArrival;
  addEventListener("popstate", arrived);
  addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='/']");
    if (!link || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
    // Another app gets a fresh page, so that nothing of this one is left on it.
    if ((new URL(link.href).searchParams.get("app") ?? "") !== app) return;
    event.preventDefault();
    go(link.href);
  });
  arrived();
}
