// Runs a worker, and makes one client call for each line of standard input: see ../README.md.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"slices"
	"time"

	"github.com/dapr/durabletask-go/api"
	"github.com/dapr/durabletask-go/workflow"
	dapr "github.com/dapr/go-sdk/client"
)

type request struct {
	Call, ID, Name string
	Input          any
}

func main() {
	dapr.SetLogger(log.Default()) // Its own logger writes to standard output.
	sidecar, err := dapr.NewClient()
	must(err)
	client := workflow.NewClient(sidecar.GrpcClientConn())

	registry := workflow.NewRegistry()
	for name, code := range workflows {
		if !slices.Contains(without, name) {
			must(registry.AddWorkflowN(name, code))
		}
	}
	for name, code := range activities {
		if !slices.Contains(without, name) {
			must(registry.AddActivityN(name, code))
		}
	}
	must(client.StartWorker(context.Background(), registry))

	requests, replies := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for requests.More() {
		var r request
		must(requests.Decode(&r))
		if result, err := call(client, r); err != nil {
			must(replies.Encode(map[string]any{"error": err.Error()}))
		} else {
			must(replies.Encode(map[string]any{"result": result}))
		}
	}
}

func call(client *workflow.Client, r request) (any, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	switch r.Call {
	case "start":
		return client.ScheduleWorkflow(ctx, r.Name, workflow.WithInstanceID(r.ID), workflow.WithInput(r.Input))
	case "state":
		return describe(client.FetchWorkflowMetadata(ctx, r.ID, workflow.WithFetchPayloads(true)))
	case "wait":
		return describe(client.WaitForWorkflowCompletion(ctx, r.ID, workflow.WithFetchPayloads(true)))
	case "raise":
		return nil, client.RaiseEvent(ctx, r.ID, r.Name, workflow.WithEventPayload(r.Input))
	case "suspend":
		return nil, client.SuspendWorkflow(ctx, r.ID, "")
	case "resume":
		return nil, client.ResumeWorkflow(ctx, r.ID, "")
	case "terminate":
		return nil, client.TerminateWorkflow(ctx, r.ID, workflow.WithOutput(r.Input))
	case "purge":
		return true, client.PurgeWorkflowState(ctx, r.ID)
	case "list":
		page, err := client.ListInstanceIDs(ctx, workflow.WithListInstanceIDsInstanceIDPrefix(r.ID))
		if err != nil {
			return nil, err
		}
		return page.InstanceIds, nil
	}
	return scheduleCall(ctx, client, r)
}

func describe(state *workflow.WorkflowMetadata, err error) (any, error) {
	if errors.Is(err, api.ErrInstanceNotFound) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return map[string]string{
		"status":  state.String(),
		"output":  state.Output.GetValue(),
		"failure": state.FailureDetails.GetErrorMessage(),
	}, nil
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
