"""A test of a long workflow, as a user of `perdure.testing` would write it."""

import logging
import resource
import time
from datetime import timedelta

from benchmarks.results import Check, Result, medians
from perdure.testing import Sidecar

DAYS = 30


def skip_time(bench):
    """A test of a 30-day workflow with an approval"""
    rounds = [_one_test() for _ in range(bench.rounds)]
    totals = [each["whole test s"] for each in rounds]
    return Result(
        {"stock Python SDK": medians(rounds)},
        [Check("Seconds for the whole test", totals, "under", 3)],
    )


def _one_test():
    import dapr.ext.workflow as wf
    from dapr.ext.workflow.logger import LoggerOptions

    def remind(_, day):
        return day

    def trial(ctx, _):
        for day in range(DAYS):
            yield ctx.create_timer(timedelta(days=1))
            yield ctx.call_activity(remind, input=day)
        return (yield ctx.wait_for_external_event("approval", timeout=timedelta(days=7)))

    quiet = LoggerOptions(log_level=logging.CRITICAL)
    cpu, began = _cpu_seconds(), time.monotonic()
    with Sidecar() as sidecar:
        ready = time.monotonic()
        runtime = wf.WorkflowRuntime(logger_options=quiet)
        runtime.register_workflow(trial)
        runtime.register_activity(remind)
        runtime.start()
        try:
            client = wf.DaprWorkflowClient(logger_options=quiet)
            instance_id = client.schedule_new_workflow(trial)
            sidecar.advance(timedelta(days=DAYS))
            client.raise_workflow_event(instance_id, "approval", data="yes")
            state = client.wait_for_workflow_completion(instance_id, timeout_in_seconds=60)
            client.close()
            done = time.monotonic()
        finally:
            runtime.shutdown()
        stopped = time.monotonic()
    if (
        state.serialized_output != '"yes"'
        or (state.last_updated_at - state.created_at).days != DAYS
    ):
        raise RuntimeError(f"The workflow did not end with its approval on day {DAYS}: {state}")
    return {
        "sidecar's start s": ready - began,
        "workflow s": done - ready,
        "worker's shutdown s": stopped - done,
        "whole test s": time.monotonic() - began,
        "CPU s": _cpu_seconds() - cpu,
    }


def _cpu_seconds():
    """Of this process, and of the sidecars that have ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
