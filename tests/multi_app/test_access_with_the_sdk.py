"""The stock SDK meets a WorkflowAccessPolicy between two real sidecars."""

from contextlib import ExitStack

import grpc
import pytest
import yaml
from dapr.ext.workflow import PropagationScope, TaskFailedError

from perdure.transport import SCHEDULER, Identity
from tests.support.access import may, may_call, policy
from tests.support.certificates import Authority
from tests.support.cluster import ClusterSidecar, SchedulerProcess, start_together
from tests.support.deployment import Deployment
from tests.support.http import call
from tests.support.sdk import Client, fresh, workers
from tests.support.waiting import eventually

DENIED = "WorkflowAccessPolicyDenied: access denied by workflow access policy"


class InMemoryScheduler(SchedulerProcess):
    def _command(self):
        return [part for part in super()._command() if "--etcd" not in part] + ["--in-memory"]


def order(ctx, steps):
    how = {"app_id": "payments", "propagation": PropagationScope.OWN_HISTORY}
    try:
        for step in steps:
            start = ctx.call_child_workflow if step == "order" else ctx.call_activity
            yield start(step, input=[], **({} if step == "check" else how))
    except TaskFailedError as error:
        return f"{error.details.error_type}: {error.details.message}"
    return "done"


def register(runtime):
    runtime.register_workflow(fresh(order), name="order")
    for name in ("check", "charge", "refund"):
        runtime.register_activity(lambda _ctx, _input: None, name=name)


def test_calls_are_denied_and_allowed_as_the_file_changes(tmp_path):
    authority = Authority(tmp_path / "authority")
    scheduler = InMemoryScheduler(tmp_path / "scheduler", [], tls=authority.issue(SCHEDULER))
    after_check = may_call("refund", requires=["activity.completed check orders"])
    guard = policy(may_call("charge"), after_check, scopes=["payments"])
    orders, payments = (
        ClusterSidecar(
            tmp_path / app_id,
            [scheduler.address],
            tls=authority.issue(Identity("default", app_id)),
            app_id=app_id,
            components=[guard],
            features=["WorkflowHistorySigning"],
            fast_path=app_id == "orders",
        )
        for app_id in ("orders", "payments")
    )
    with ExitStack() as stack:
        stack.enter_context(scheduler)
        start_together([stack.push(orders), stack.push(payments)])
        for sidecar in (orders, payments):
            stack.enter_context(workers(Deployment([sidecar]), register))
        client = stack.enter_context(Client(orders.grpc_address))

        def policies_of(sidecar):
            metadata = call(sidecar.http_port, "GET", "/v1.0/metadata").body
            return metadata.get("workflowAccessPolicies")

        assert (policies_of(orders), policies_of(payments)) == (None, [{"name": "guard"}])
        assert client.run("order", ["charge"]) == client.run("order", ["check", "refund"]) == "done"
        assert client.run("order", ["order"]) == client.run("order", ["refund"]) == DENIED
        with pytest.raises(
            grpc.RpcError, match="operation 'schedule' on workflow 'order'"
        ) as error:
            client.start("order", [], app_id="payments")
        assert error.value.code() == grpc.StatusCode.PERMISSION_DENIED
        over_http = "/v1.0/workflows/dapr/order/start?appID=payments"
        assert call(orders.http_port, "POST", over_http).status == 403
        assert payments.metric("acl_action_denied_total", src_app_id="orders") == 4

        changed = yaml.safe_dump(policy(may("schedule", "ord*"), name="changed"))
        (payments.directory / "resources" / "components.yaml").write_text(changed)
        eventually(lambda: policies_of(payments) == [{"name": "changed"}])
        assert client.run("order", ["order"]) == "done"
        assert client.run("order", ["charge"]) == DENIED
