// The load through the stock Go SDK. Its argument is the sidecar's gRPC address.
//
// It speaks the protocol of benchmarks/drivers/closed_loop.py.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dapr/durabletask-go/workflow"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

const (
	chainLength = 5
	fanOutWidth = 10
)

var outputs = map[string]func(int) int{
	"chain":   func(number int) int { return number + chainLength },
	"fan-out": func(number int) int { return fanOutWidth * (number + 1) },
}

func addOne(ctx workflow.ActivityContext) (any, error) {
	var number int
	err := ctx.GetInput(&number)
	return number + 1, err
}

func chain(ctx *workflow.WorkflowContext) (any, error) {
	var number int
	err := ctx.GetInput(&number)
	for step := 0; step < chainLength && err == nil; step++ {
		err = ctx.CallActivity("add_one", workflow.WithActivityInput(number)).Await(&number)
	}
	return number, err
}

func fanOut(ctx *workflow.WorkflowContext) (any, error) {
	var number, sum int
	if err := ctx.GetInput(&number); err != nil {
		return nil, err
	}
	tasks := make([]workflow.Task, fanOutWidth)
	for i := range tasks {
		tasks[i] = ctx.CallActivity("add_one", workflow.WithActivityInput(number))
	}
	for _, task := range tasks {
		if err := task.Await(&number); err != nil {
			return nil, err
		}
		sum += number
	}
	return sum, nil
}

func run(client *workflow.Client, shape string, number int) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	id, err := client.ScheduleWorkflow(ctx, shape, workflow.WithInput(number))
	must(err)
	state, err := client.WaitForWorkflowCompletion(ctx, id, workflow.WithFetchPayloads(true))
	must(err)
	if output := state.Output.GetValue(); output != strconv.Itoa(outputs[shape](number)) {
		log.Fatalf("A %s gave %q for the input %d: %v", shape, output, number, state.FailureDetails)
	}
}

func batch(client *workflow.Client, shape string, users int, seconds float64) map[string]any {
	var numbers atomic.Int64
	var running sync.WaitGroup
	byUser, began := make([][]float64, users), time.Now()
	for user := range users {
		running.Go(func() {
			for more := true; more; more = time.Since(began).Seconds() < seconds {
				started := time.Now()
				run(client, shape, int(numbers.Add(1)))
				byUser[user] = append(byUser[user], time.Since(started).Seconds())
			}
		})
	}
	running.Wait()
	elapsed, latencies := time.Since(began), slices.Concat(byUser...)
	slices.Sort(latencies)
	return map[string]any{
		"workflows": len(latencies),
		"seconds":   elapsed.Seconds(),
		"p50_ms":    latencies[len(latencies)/2] * 1000,
	}
}

func main() {
	// The SDK logs to standard output, which is kept for the answers.
	answers := json.NewEncoder(os.Stdout)
	os.Stdout = os.Stderr

	connection, err := grpc.NewClient(os.Args[1], grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(err)
	registry := workflow.NewRegistry()
	must(registry.AddActivityN("add_one", addOne))
	must(registry.AddWorkflowN("chain", chain))
	must(registry.AddWorkflowN("fan-out", fanOut))
	client := workflow.NewClient(connection)
	must(client.StartWorker(context.Background(), registry))

	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var shape string
		var users int
		var seconds float64
		_, err := fmt.Sscan(lines.Text(), &shape, &users, &seconds)
		must(err)
		must(answers.Encode(batch(client, shape, users, seconds)))
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
