// A modal form. Nothing is sent until it is confirmed, and a refusal leaves what was typed in it.

import { h, render } from "./dom.js";
import { count } from "./format.js";
import { jsonProblem } from "./json.js";
import { notify } from "./parts.js";

const SAMPLE = 5;
const SENT = "The request has been sent, and cannot be taken back.";

export const labelled = (label, hint, control) =>
  h("label.field", { key: label }, h("span", {}, label), control, hint && h("small", {}, hint));

export const textField = (name, label, { hint, ...props } = {}) =>
  labelled(label, hint, h("input", { name, autocomplete: "off", spellcheck: "false", ...props }));

export function jsonField(name, label, hint) {
  const oninput = ({ target }) => target.setCustomValidity(jsonProblem(target.value));
  return labelled(
    label,
    hint,
    h("textarea", { name, rows: 3, spellcheck: "false", placeholder: "JSON", oninput }),
  );
}

export const checkField = (name, label, checked) =>
  h("label.check", { key: name }, h("input", { type: "checkbox", name, checked }), label);

export const sample = (lines) =>
  h(
    "ul.sample",
    {},
    lines.slice(0, SAMPLE).map((line) => h("li", {}, line)),
    lines.length > SAMPLE && h("li.muted", {}, `and ${count(lines.length - SAMPLE)} more`),
  );

export const warning = (key, ...text) => h(".advice", { key }, text);

/** The modal form in which single and bulk actions ask for confirmation. */
export class Dialog {
  #node = document.body.appendChild(document.createElement("dialog"));
  /** What the fields hold now. An unticked box and an empty field are left out. */
  #values = {};

  /**
   * `title`, `body` and `confirm` may be functions of the fields' values, which begin as `values`.
   * `submit(values)` may return false to stay open. With no `confirm`, it can only be closed.
   * While `submit` runs it cannot be cancelled, unless it has set `stop` to a function.
   */
  constructor({ values = {}, ...options }) {
    this.#values = values;
    this.#node.setAttribute("aria-labelledby", "dialog-title");
    this.#node.oncancel = (event) => {
      if (!this.busy) return;
      event.preventDefault();
      this.stop?.();
    };
    this.#node.onclose = () => {
      this.#node.remove();
      // A second Escape, or leaving the page, closes it whatever we say.
      if (this.busy && !this.stop) notify(SENT);
    };
    this.update(options);
    this.#node.showModal();
  }

  get open() {
    return this.#node.open;
  }

  update(changes) {
    const { cancel = "Cancel", danger, busy, stop, error } = Object.assign(this, changes);
    const [title, body, confirm] = [this.title, this.body, this.confirm].map((part) =>
      typeof part === "function" ? part(this.#values) : part,
    );
    const sent = !!busy && !stop;
    const oninput = ({ currentTarget }) => {
      this.#values = valuesOf(currentTarget);
      this.update();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      if (confirm && !this.busy) this.#submit(valuesOf(event.target));
    };
    const onclick = () => (this.busy ? this.stop?.() : this.#node.close());
    render(
      this.#node,
      h(
        "form",
        { oninput, onsubmit },
        h("h2", { id: "dialog-title" }, title),
        body,
        error && h("p.problem", { role: "alert" }, error),
        h(
          "footer",
          {},
          h("span.muted.grow", { role: "status" }, sent && SENT),
          h(
            "button",
            { key: "cancel", type: "button", autofocus: danger, "aria-disabled": sent, onclick },
            cancel,
          ),
          confirm &&
            h("button", { class: danger ? "danger" : "primary", "aria-disabled": !!busy }, confirm),
        ),
      ),
    );
    // The control that had the focus may have gone.
    if (this.open && !this.#node.contains(document.activeElement))
      this.#node.querySelector("footer button").focus();
  }

  async #submit(values) {
    this.update({ busy: true, error: null });
    try {
      const stays = (await this.submit(values)) === false;
      this.update({ busy: false });
      if (!stays) this.#node.close();
    } catch (error) {
      const inDoubt = error.outage || error.status === 503;
      const doubt = inDoubt ? " The action may still have happened: look before you repeat it." : "";
      this.update({ busy: false, error: error.message + doubt, ...(inDoubt && { cancel: "Close" }) });
      if (!this.open) notify(this.error);
    }
  }
}

const valuesOf = (form) =>
  Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim()));
