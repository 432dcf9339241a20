package conformance;

import io.dapr.workflows.WorkflowContext;
import java.util.function.BooleanSupplier;

public final class Suggestion {
  private static final String EVENT = "perdure.continue-as-new-suggested";

  /**
   * Call this once, at the top of a workflow. What it returns tells whether the sidecar has
   * suggested continuing as new, and never waits.
   */
  public static BooleanSupplier watch(WorkflowContext ctx) {
    return ctx.waitForExternalEvent(EVENT, Object.class)::isDone;
  }
}
