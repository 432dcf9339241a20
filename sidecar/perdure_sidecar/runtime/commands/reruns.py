"""Reads the source of a rerun, and makes a start out of it."""

from perdure.wire import state_pb2 as st
from perdure_sidecar.core import tampering
from perdure_sidecar.core.errors import WorkflowError
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.rerun import history_to_rerun, refusal_of_child
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.reads import read_instance, read_state
from perdure_sidecar.runtime.router import Router

MAX_ANCESTORS = 100


async def as_start(context: Context, router: Router, rerun: st.Command) -> st.Command:
    source = await read_instance(context.store, rerun.rerun.sourceInstanceID)
    if source:
        tampering.check_readable(source.id, source.header)
    if source and source.summary.parent_id is not None:
        raise await _refusal(context, router, source)
    start = st.Command()
    start.CopyFrom(rerun)
    start.start.history.extend(history_to_rerun(source, rerun.rerun, rerun.instance_id))
    if source:
        link = start.start.rerun_of
        link.instance_id, link.source_execution_id = source.id, source.execution_id
        link.event_id = rerun.rerun.eventID
    await context.payloads.restore(start)  # It will outlive its source.
    return start


async def _refusal(context: Context, router: Router, source: Instance) -> WorkflowError:
    """Follows parents up to the root, through whichever apps they run in."""
    own_app, origin = context.settings.policy.app_id, source.header.origin
    app_id, instance_id, is_root = origin.app_id, origin.instance_id, False
    for _ in range(MAX_ANCESTORS):
        try:
            if app_id in ("", own_app):
                state = await read_state(context.store, instance_id, False)
            else:
                read = st.Command(app_id=app_id, instance_id=instance_id, read=st.Read())
                state = (await router.send(read, timeout=0)).state
        except WorkflowError:
            break
        if state is None or not state.instanceId:
            break
        if is_root := not state.HasField("parentInstanceId"):
            break
        app_id, instance_id = state.parentAppId.value or app_id, state.parentInstanceId.value
    return refusal_of_child(instance_id, "" if app_id == own_app else app_id, is_root=is_root)
