// A table that becomes a list of labelled values on a phone.

import { h } from "./dom.js";

/** `columns` maps each heading to the function that draws its cell. `keyOf` identifies a row. */
export function grid(label, columns, rows, keyOf) {
  const headings = Object.keys(columns);
  const cells = (row) =>
    headings.map((name) => h("td", { "data-label": name }, h("div", {}, columns[name](row))));
  return h(
    "table.grid",
    { "aria-label": label },
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        headings.map((name) => h("th", { scope: "col" }, name)),
      ),
    ),
    h(
      "tbody",
      {},
      rows.map((row) => h("tr", { key: keyOf(row) }, cells(row))),
    ),
  );
}
