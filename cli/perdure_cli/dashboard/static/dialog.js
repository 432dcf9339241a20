// A modal form. Nothing is sent until it is confirmed, and a refusal leaves what was typed in it.

import { h, render } from "./dom.js";
import { jsonProblem } from "./json.js";

const labelled = (label, hint, control) =>
  h("label.field", { key: label }, h("span", {}, label), control, hint && h("small", {}, hint));

export const textField = (name, label, { hint, ...props } = {}) =>
  labelled(label, hint, h("input", { name, autocomplete: "off", spellcheck: "false", ...props }));

export function jsonField(name, label, hint) {
  const oninput = ({ target }) => target.setCustomValidity(jsonProblem(target.value));
  return labelled(
    label,
    hint,
    h("textarea", { name, rows: 5, spellcheck: "false", placeholder: "JSON", oninput }),
  );
}

export const checkField = (name, label, checked) =>
  h("label.check", { key: name }, h("input", { type: "checkbox", name, checked }), label);

/** The modal form in which single and bulk actions ask for confirmation. */
export class Dialog {
  #node = document.body.appendChild(document.createElement("dialog"));

  /** `submit(values)` may return false to stay open. With no `confirm`, it can only be closed. */
  constructor(options) {
    this.#node.setAttribute("aria-labelledby", "dialog-title");
    this.#node.onclose = () => this.#node.remove();
    this.update(options);
    this.#node.showModal();
  }

  get open() {
    return this.#node.open;
  }

  update(changes) {
    const {
      title,
      body,
      confirm,
      cancel = "Cancel",
      danger,
      busy,
      error,
    } = Object.assign(this, changes);
    const onsubmit = (event) => {
      event.preventDefault();
      if (!this.busy) this.#submit(new FormData(event.target));
    };
    render(
      this.#node,
      h(
        "form",
        { onsubmit },
        h("h2", { id: "dialog-title" }, title),
        body,
        error && h("p.problem", { role: "alert" }, error),
        h(
          "footer",
          {},
          h(
            "button",
            { type: "button", autofocus: danger, onclick: () => this.#node.close() },
            cancel,
          ),
          confirm &&
            h("button", { class: danger ? "danger" : "primary", "aria-disabled": !!busy }, confirm),
        ),
      ),
    );
  }

  async #submit(form) {
    this.update({ busy: true, error: null });
    try {
      const filled = [...form].filter(([, value]) => value.trim());
      if ((await this.submit(Object.fromEntries(filled))) !== false) this.#node.close();
    } catch (error) {
      const doubt = error.outage
        ? " The action may still have happened: look before you repeat it."
        : "";
      this.update({ error: error.message + doubt });
    }
    this.update({ busy: false });
  }
}
