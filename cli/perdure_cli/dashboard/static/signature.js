// Whether the signature of a workflow's stored state holds.

import { get } from "./api.js";
import { h, redraw } from "./dom.js";
import { fact, prose } from "./parts.js";

const VERDICTS = {
  valid: ["good", "Valid"],
  invalid: ["bad", "Does not hold"],
  unsigned: ["warn", "Not signed"],
};

/** Checking reads the whole instance, so the page does it again only when the status changes. */
export class Signature {
  #checked = null;
  #found = null;

  async follow({ id, executionId, status, stallReason }) {
    const state = JSON.stringify([executionId, status, stallReason]);
    if (state === this.#checked) return;
    this.#checked = state;
    const found = await get("verify", { id }).catch((error) => {
      // A sidecar of an earlier release has no such route.
      if (error.outage || error.status === 503) this.#checked = null;
      return null;
    });
    if (state === this.#checked || !found) this.#found = found;
    redraw();
  }

  fact() {
    const [tone, verdict] = VERDICTS[this.#found?.signature] ?? [];
    return verdict && fact("Signature", h(`span.verdict.${tone}`, {}, verdict));
  }

  /** A stall for the same cause says this already. */
  problem({ stallReason }) {
    const { problem, remedy } = this.#found ?? {};
    return (
      problem &&
      stallReason !== "HISTORY_TAMPERED" &&
      h("p.advice", { key: "signature" }, prose(problem), " ", remedy && prose(remedy))
    );
  }
}
