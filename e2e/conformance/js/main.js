// Runs a worker, and makes one client call for each line of standard input: see ../README.md.
import { Console } from "node:console";
import { createInterface } from "node:readline";

import { DaprWorkflowClient, WorkflowRuntime, WorkflowRuntimeStatus } from "@dapr/dapr";

import { without } from "./release.js";
import { activities, workflows } from "./workflows.js";

globalThis.console = new Console(process.stderr); // The SDK logs to the console.

const runtime = new WorkflowRuntime();
const released = (all) => Object.entries(all).filter(([name]) => !without.includes(name));
released(workflows).forEach(([name, code]) => runtime.registerWorkflowWithName(name, code));
released(activities).forEach(([name, code]) => runtime.registerActivityWithName(name, code));
await runtime.start();

const client = new DaprWorkflowClient();

const describe = (state) =>
  state && {
    status: WorkflowRuntimeStatus[state.runtimeStatus],
    output: state.serializedOutput,
    failure: state.workflowFailureDetails?.getErrorMessage(),
  };

const calls = {
  start: ({ id, name, input }) => client.scheduleNewWorkflow(name, input, id),
  state: ({ id }) => client.getWorkflowState(id, true).then(describe),
  wait: ({ id }) => client.waitForWorkflowCompletion(id, true, 120).then(describe),
  raise: ({ id, name, input }) => client.raiseEvent(id, name, input),
  suspend: ({ id }) => client.suspendWorkflow(id),
  resume: ({ id }) => client.resumeWorkflow(id),
  terminate: ({ id, input }) => client.terminateWorkflow(id, input),
  purge: ({ id }) => client.purgeWorkflow(id),
};

for await (const line of createInterface({ input: process.stdin })) {
  const request = JSON.parse(line);
  const reply = await calls[request.call](request).then(
    (result) => ({ result }),
    (error) => ({ error: String(error) }),
  );
  process.stdout.write(`${JSON.stringify(reply)}\n`);
}
process.exit();
