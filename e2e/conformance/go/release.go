// What a test varies from one release of the app to the next: see ../README.md.
package main

import (
	"cmp"
	"errors"
	"os"
	"strings"
	"time"

	"github.com/dapr/durabletask-go/workflow"
)

var (
	without  = strings.Split(os.Getenv("WITHOUT"), ",")
	steps    = strings.Split(cmp.Or(os.Getenv("STEPS"), "reserve,wait,charge"), ",")
	swallows = os.Getenv("SWALLOW") != ""
)

func order(ctx *workflow.WorkflowContext, j job) (any, error) {
	for _, step := range steps {
		if err := take(ctx, step, j); err != nil && !swallows {
			return nil, err
		}
	}
	return "done", nil
}

func take(ctx *workflow.WorkflowContext, step string, j job) error {
	input := workflow.WithActivityInput(j)
	switch step {
	case "wait":
		item, err := await[int](ctx.WaitForExternalEvent("item", forever))
		if item < 0 {
			return errors.New("no such item")
		}
		return err
	case "timer":
		return ctx.CreateTimer(0).Await(nil)
	case "slow":
		policy := workflow.RetryPolicy{MaxAttempts: 5, InitialRetryInterval: 100 * time.Millisecond}
		return ctx.CallActivity(step, input, workflow.WithActivityRetryPolicy(&policy)).Await(nil)
	}
	if strings.HasPrefix(step, "patch") {
		activity, guards := strings.CutPrefix(step, "patched-")
		if !ctx.IsPatched(step) || !guards {
			return nil
		}
		step = activity
	}
	return ctx.CallActivity(step, input).Await(nil)
}
