"""An agent that researches a topic, and publishes a report once a person has approved it.

perdure run --app-id agent --config examples/agent/config.yaml -- python examples/agent/agent.py
"""

import logging
import signal
from datetime import timedelta

import dapr.ext.workflow as wf
from dapr.ext.workflow.logger import LoggerOptions

NOTES_PER_GENERATION = 3
REVIEW_TIME = timedelta(days=30)
MODEL_RETRIES = wf.RetryPolicy(
    first_retry_interval=timedelta(minutes=1), backoff_coefficient=2, max_number_of_attempts=5
)

runtime = wf.WorkflowRuntime(logger_options=LoggerOptions(log_level=logging.WARNING))


@runtime.workflow
def research(ctx: wf.DaprWorkflowContext, task: dict):
    """`task` has a `topic`, the number of `sources` to read, and the `notes` so far."""
    task = {"sources": 4, "notes": [], **task}

    for _ in range(NOTES_PER_GENERATION):
        answer = yield ctx.call_activity(ask_model, input=task, retry_policy=MODEL_RETRIES)
        if "report" in answer:
            break
        task["notes"].append(answer["note"])
    else:
        # History grows with each call, so a long loop starts again with only what it has learnt.
        return ctx.continue_as_new(task, save_events=True)

    ctx.set_custom_status(f"awaiting review: {answer['report']}")
    try:
        review = yield ctx.wait_for_external_event("review", timeout=REVIEW_TIME)
    except TimeoutError:
        return "dropped: nobody reviewed it"
    if review != "approve":
        task["notes"].append(f"the reviewer said: {review}")
        return ctx.continue_as_new(task, save_events=True)
    return (yield ctx.call_activity(publish, input=answer["report"]))


@runtime.activity
def ask_model(_: wf.WorkflowActivityContext, task: dict) -> dict:
    """It has no rate limiter: the policy in config.yaml decides when it may run."""
    return complete(task)


@runtime.activity
def publish(_: wf.WorkflowActivityContext, report: str) -> str:
    print(f"published: {report}", flush=True)
    return f"published: {report}"


def complete(task: dict) -> dict:
    """Stands in for a model's API, so that the example needs no account and no network."""
    notes = task["notes"]
    if len(notes) < task["sources"]:
        return {"note": f"source {len(notes) + 1}"}
    return {"report": f"{task['topic']} ({', '.join(notes)})"}


if __name__ == "__main__":
    stop = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, stop)
    runtime.start()
    print("The agent is ready.", flush=True)
    signal.sigwait(stop)
    runtime.shutdown()
