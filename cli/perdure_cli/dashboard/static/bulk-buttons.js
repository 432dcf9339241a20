// The buttons that act on everything that a filter matches.

import { bulk, statusesFor } from "./bulk.js";
import { h } from "./dom.js";
import { FINISHED } from "./parts.js";

/** Whether any workflow that the filters match can be in this status. */
function allows(filters, status) {
  if (filters.cause) return status === "FAILED";
  if (filters.stallReason && FINISHED.includes(status)) return false;
  const hasEnded = filters.endedAfter || filters.endedBefore || filters.sort === "ended";
  return !hasEnded || FINISHED.includes(status);
}

/** `filters()` gives the API's parameters. It is called again on a click, since an age moves on. */
export const bulkButton = (action, label, filters, refresh, props) =>
  statusesFor(action, filters()).some((status) => allows(filters(), status)) &&
  h(
    "button",
    {
      key: action,
      class: ["terminate", "purge"].includes(action) && "risky",
      onclick: () => bulk(action, filters(), refresh),
      ...props,
    },
    label,
  );
