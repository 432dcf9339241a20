package main

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/dapr/durabletask-go/workflow"
)

// scheduleOptions is the input of the call `schedule-create`.
type scheduleOptions struct {
	Cron, App, Namespace  string
	Input                 any
	Due, Expires          *time.Time
	Repeats               uint32
	SkipMissed, Overwrite bool
}

// The request's ID is the schedule's name, or the token of a page.
func scheduleCall(ctx context.Context, client *workflow.Client, r request) (any, error) {
	switch r.Call {
	case "schedule-create":
		var o scheduleOptions
		raw, err := json.Marshal(r.Input)
		must(err)
		must(json.Unmarshal(raw, &o))
		return client.CreateWorkflowSchedule(ctx, r.ID, r.Name, o.Cron, o.forSDK()...)
	case "schedule-get":
		return client.GetWorkflowSchedule(ctx, r.ID)
	case "schedule-list":
		options := []workflow.ListWorkflowSchedulesOptions{workflow.WithListWorkflowSchedulesPageSize(1)}
		if r.ID != "" {
			options = append(options, workflow.WithListWorkflowSchedulesContinuationToken(r.ID))
		}
		return client.ListWorkflowSchedules(ctx, options...)
	case "schedule-trigger":
		return client.TriggerWorkflowSchedule(ctx, r.ID)
	case "schedule-delete":
		return client.DeleteWorkflowSchedule(ctx, r.ID)
	}
	return nil, fmt.Errorf("there is no call named %q", r.Call)
}

func (o scheduleOptions) forSDK() (options []workflow.CreateWorkflowScheduleOptions) {
	add := func(wanted bool, option workflow.CreateWorkflowScheduleOptions) {
		if wanted {
			options = append(options, option)
		}
	}
	add(o.Input != nil, workflow.WithScheduleInput(o.Input))
	add(o.Repeats > 0, workflow.WithScheduleRepeats(o.Repeats))
	add(o.App != "", workflow.WithScheduleTargetAppID(o.App))
	add(o.Namespace != "", workflow.WithScheduleTargetAppNamespace(o.Namespace))
	add(o.SkipMissed, workflow.WithScheduleSkipMissed())
	add(o.Overwrite, workflow.WithScheduleOverwrite())
	if o.Due != nil {
		options = append(options, workflow.WithScheduleDueTime(*o.Due))
	}
	if o.Expires != nil {
		options = append(options, workflow.WithScheduleExpirationTime(*o.Expires))
	}
	return options
}
