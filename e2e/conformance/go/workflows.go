package main

import (
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/dapr/durabletask-go/workflow"
)

// job is the input of most workflows. Each reads the fields that it needs.
type job struct {
	Start int    `json:"start"`
	Count int    `json:"count"`
	Size  int    `json:"size"`
	Gate  string `json:"gate"`
	Child string `json:"child"`
	Seen  []int  `json:"seen"`
}

func (j job) gateFor(index int) string {
	if index >= j.Count/2 {
		return j.Gate
	}
	return ""
}

const forever = -1

var activities = map[string]workflow.Activity{
	"increment": typed(increment),
	"audit":     typed(increment),
	"reserve":   typed(increment),
	"charge":    typed(increment),
	"slow":      typed(increment),
	"refuse":    func(workflow.ActivityContext) (any, error) { return nil, errOutOfStock },
	"flaky":     flaky,
	"fill": typed(func(_ workflow.ActivityContext, size int) (any, error) {
		return strings.Repeat("x", size), nil
	}),
	"repeat": typed(func(_ workflow.ActivityContext, text string) (any, error) { return text, nil }),
}

var workflows = map[string]workflow.Workflow{
	"chain":   typed(chain),
	"fanOut":  typed(fanOut),
	"nap":     typed(nap),
	"collect": typed(collect),
	"relay":   typed(relay),
	"parent":  typed(parent),
	"doomed":  doomed,
	"retry":   retry,
	"echo":    typed(echo),
	"hoard":   typed(hoard),
	"heed":    typed(heed),
	"order":   typed(order),
}

// typed decodes the input of a workflow or an activity before running it.
func typed[C interface{ GetInput(any) error }, I any](run func(C, I) (any, error)) func(C) (any, error) {
	return func(ctx C) (any, error) {
		var input I
		if err := ctx.GetInput(&input); err != nil {
			return nil, err
		}
		return run(ctx, input)
	}
}

func await[T any](task workflow.Task) (result T, err error) {
	err = task.Await(&result)
	return result, err
}

func increment(_ workflow.ActivityContext, j job) (any, error) {
	if j.Gate == "" {
		return j.Start + 1, nil
	}
	if err := tally(j.Gate + ".entered"); err != nil {
		return nil, err
	}
	for _, err := os.Stat(j.Gate); err != nil; _, err = os.Stat(j.Gate) {
		time.Sleep(50 * time.Millisecond)
	}
	return j.Start + 1, tally(j.Gate + ".left")
}

func tally(path string) error {
	file, err := os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteString(".")
	return errors.Join(err, file.Close())
}

var (
	errOutOfStock = errors.New("out of stock")
	attempts      atomic.Int32
)

func flaky(workflow.ActivityContext) (any, error) {
	if attempt := attempts.Add(1); attempt >= 3 {
		return attempt, nil
	}
	return nil, errOutOfStock
}

func chain(ctx *workflow.WorkflowContext, j job) (any, error) {
	value := j.Start
	for index := range j.Count {
		input := workflow.WithActivityInput(job{Start: value, Gate: j.gateFor(index)})
		if err := ctx.CallActivity("increment", input).Await(&value); err != nil {
			return nil, err
		}
	}
	return value, nil
}

func fanOut(ctx *workflow.WorkflowContext, j job) (any, error) {
	tasks := make([]workflow.Task, j.Count)
	for index := range tasks {
		input := workflow.WithActivityInput(job{Start: index, Gate: j.gateFor(index)})
		tasks[index] = ctx.CallActivity("increment", input)
	}
	results := make([]int, j.Count)
	for index, task := range tasks {
		if err := task.Await(&results[index]); err != nil {
			return nil, err
		}
	}
	return results, nil
}

func nap(ctx *workflow.WorkflowContext, seconds int) (any, error) {
	began := ctx.CurrentTimeUTC()
	err := ctx.CreateTimer(time.Duration(seconds) * time.Second).Await(nil)
	return ctx.CurrentTimeUTC().Sub(began).Milliseconds(), err
}

func collect(ctx *workflow.WorkflowContext, j job) (any, error) {
	seen := make([]int, j.Count)
	for index := range seen {
		if err := ctx.WaitForExternalEvent("item", forever).Await(&seen[index]); err != nil {
			return nil, err
		}
	}
	return seen, nil
}

func relay(ctx *workflow.WorkflowContext, j job) (any, error) {
	item, err := await[int](ctx.WaitForExternalEvent("item", forever))
	if j.Seen = append(j.Seen, item); err != nil || len(j.Seen) == j.Count {
		return j.Seen, err
	}
	ctx.ContinueAsNew(j, workflow.WithKeepUnprocessedEvents())
	return nil, nil
}

func parent(ctx *workflow.WorkflowContext, j job) (any, error) {
	return await[any](ctx.CallChildWorkflow(j.Child, workflow.WithChildWorkflowInput(j)))
}

func doomed(ctx *workflow.WorkflowContext) (any, error) {
	return await[any](ctx.CallActivity("refuse"))
}

func retry(ctx *workflow.WorkflowContext) (any, error) {
	policy := workflow.RetryPolicy{MaxAttempts: 3, InitialRetryInterval: 100 * time.Millisecond}
	return await[int](ctx.CallActivity("flaky", workflow.WithActivityRetryPolicy(&policy)))
}

func echo(ctx *workflow.WorkflowContext, text string) (any, error) {
	return await[string](ctx.CallActivity("repeat", workflow.WithActivityInput(text)))
}

func hoard(ctx *workflow.WorkflowContext, j job) (any, error) {
	total := 0
	for range j.Count {
		text, err := await[string](ctx.CallActivity("fill", workflow.WithActivityInput(j.Size)))
		if err != nil {
			return nil, err
		}
		total += len(text)
	}
	return total, nil
}

func heed(ctx *workflow.WorkflowContext, j job) (any, error) {
	suggested := WatchSuggestion(ctx)
	for step := j.Start + 1; step <= j.Count; step++ {
		if err := ctx.CallActivity("fill", workflow.WithActivityInput(j.Size)).Await(nil); err != nil {
			return nil, err
		}
		// Asked twice, because the answer has to stay true.
		if suggested() && suggested() {
			j.Start, j.Seen = step, append(j.Seen, step)
			ctx.ContinueAsNew(j, workflow.WithKeepUnprocessedEvents())
			return nil, nil
		}
	}
	return j.Seen, nil
}
