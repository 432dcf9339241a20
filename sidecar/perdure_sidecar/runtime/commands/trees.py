"""Finds an instance's descendants, in this app's store and by asking other apps."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from perdure.wire import state_pb2 as st
from perdure_sidecar.core.errors import Unavailable
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.reads import read_instance


class _Branch(NamedTuple):
    app_id: str
    instance_id: str
    parent_id: str
    parent_execution_id: str
    unsent: st.Start | None = None


async def read_tree(
    context: Context, command: st.Command, ask: Callable[[st.Command], Awaitable[st.Reply]]
) -> list[st.Relative]:
    """Parents before their children. An id that something else has since taken is left out."""
    own_app, tree = context.settings.policy.app_id, command.tree
    found: dict[tuple[str, str], st.Relative] = {}
    pending = [_Branch(own_app, command.instance_id, tree.parent_id, tree.parent_execution_id)]
    while pending:
        app_id, instance_id, parent_id, parent, unsent = pending.pop()
        if (app_id, instance_id) in found:
            continue
        relatives = []
        if app_id != own_app:
            below = st.Tree(
                parent_id=parent_id,
                parent_execution_id=parent,
                skip_unreachable=tree.skip_unreachable,
            )
            try:
                reply = await ask(st.Command(app_id=app_id, instance_id=instance_id, tree=below))
                relatives = list(reply.tree)
            except Unavailable:
                if unsent is None and not tree.skip_unreachable:
                    raise
        else:
            instance = await read_instance(context.store, instance_id)
            if instance and (not parent or _is_child(instance, parent_id, parent)):
                relatives = [_relative(instance, own_app)]
                pending += _branches(instance, own_app)
        if unsent is not None and not relatives:
            live = not unsent.HasField("then_terminate")
            relatives = [st.Relative(app_id=app_id, instance_id=instance_id, live=live)]
        found |= {(relative.app_id, relative.instance_id): relative for relative in relatives}
    return list(found.values())


def _is_child(instance: Instance, parent_id: str, parent_execution_id: str) -> bool:
    if known := instance.header.origin.execution_id:
        return known == parent_execution_id
    return instance.summary.parent_id == parent_id  # It may have been imported.


def _relative(instance: Instance, app_id: str) -> st.Relative:
    return st.Relative(
        app_id=app_id,
        instance_id=instance.id,
        execution_id=instance.execution_id,
        live=instance.live,
        stalled=instance.stalled,
        damaged=instance.damage is not None,
        suspended=instance.header.suspended,
    )


def _branches(parent: Instance, own_app: str) -> list[_Branch]:
    unsent = {m[:2]: m.command().start for m in parent.outbox.values() if m.kind == "start"}
    targets = (
        (child.app_id or own_app, child.instance_id) for child in parent.ledger.children.values()
    )
    return [
        _Branch(*target, parent.id, parent.execution_id, unsent.get(target)) for target in targets
    ]
