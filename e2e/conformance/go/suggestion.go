package main

import "github.com/dapr/durabletask-go/workflow"

const suggestionEvent = "perdure.continue-as-new-suggested"

// WatchSuggestion is called once, at the top of a workflow. The function that it returns tells
// whether the sidecar has suggested continuing as new, and never waits.
func WatchSuggestion(ctx *workflow.WorkflowContext) func() bool {
	suggested := false
	return func() bool {
		// Reading the event uses it up, so the answer is remembered.
		suggested = suggested || ctx.WaitForExternalEvent(suggestionEvent, 0).Await(nil) == nil
		return suggested
	}
}
