const EVENT = "perdure.continue-as-new-suggested";

// Call this once, at the top of a workflow. The function that it returns tells whether the
// sidecar has suggested continuing as new, and never waits.
export function watchSuggestion(ctx) {
  const suggestion = ctx.waitForExternalEvent(EVENT);
  return () => suggestion.isComplete;
}
