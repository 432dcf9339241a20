"""A stock SDK worker that may outlive its sidecar."""

from contextlib import contextmanager

from dapr.ext.workflow import WorkflowRuntime

from tests.support.deployment import Deployment
from tests.support.sdk import endpoint, fresh


@contextmanager
def sdk_worker(sidecar, workflows, activities):
    """`workflows` are functions, and `activities` maps names to functions."""
    runtime = WorkflowRuntime(**endpoint(sidecar.grpc_address), maximum_thread_pool_workers=16)
    for workflow in workflows:
        runtime.register_workflow(fresh(workflow), name=workflow.__name__)
    for name, activity in activities.items():
        runtime.register_activity(fresh(activity), name=name)
    runtime.start()
    try:
        Deployment([sidecar]).await_workers(1)
        yield
    finally:
        runtime.shutdown()
