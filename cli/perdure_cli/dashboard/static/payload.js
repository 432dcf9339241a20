// Shows payloads and failures.

import { h } from "./dom.js";
import { bytes } from "./format.js";
import { indented } from "./json.js";
import { copyButton, notify } from "./parts.js";

/** How much of a payload a page asks for. The rest is a download. */
export const SHOWN_BYTES = 32768;

const bodies = new WeakMap();

function body(payload) {
  if (!bodies.has(payload)) {
    const pieces = indented(payload.text, payload.truncated) ?? [["", payload.text]];
    const text = pieces.map(([kind, piece]) => (kind ? h(`span.json-${kind}`, {}, piece) : piece));
    bodies.set(
      payload,
      h("pre", { tabindex: 0 }, text, payload.truncated && h("span.muted", {}, " …")),
    );
  }
  return bodies.get(payload);
}

async function download(label, loadWhole) {
  try {
    const url = URL.createObjectURL(
      new Blob([(await loadWhole()).text], { type: "application/octet-stream" }),
    );
    Object.assign(document.createElement("a"), {
      href: url,
      download: `${label.toLowerCase()}.json`,
    }).click();
    setTimeout(() => URL.revokeObjectURL(url), 60000);
  } catch (error) {
    notify(`Cannot download it: ${error.message}`);
  }
}

export function payloadView(label, payload, loadWhole) {
  if (!payload) return null;
  const note = payload.offloaded
    ? ", offloaded; this is its reference"
    : payload.truncated && ", cut short here";
  return h(
    "figure.payload",
    { key: label, "aria-label": label },
    h(
      "figcaption",
      {},
      h("h3", {}, label),
      h("span.muted", {}, bytes(payload.size), note),
      payload.truncated
        ? h("button.quiet", { onclick: () => download(label, loadWhole) }, "Download")
        : copyButton(`the ${label.toLowerCase()}`, payload.text),
    ),
    body(payload),
  );
}

export function failureView(failure, { folded = false } = {}) {
  if (!failure) return null;
  const trace =
    failure.stackTrace &&
    h("pre", { tabindex: 0, "aria-label": "Stack trace" }, failure.stackTrace);
  return h(
    ".failure",
    {},
    h("strong", {}, failure.type || "Error"),
    h("p", {}, failure.message),
    trace && folded ? h("details", {}, h("summary", {}, "Stack trace"), trace) : trace,
  );
}
