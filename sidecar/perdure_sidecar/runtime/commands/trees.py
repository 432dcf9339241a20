"""Finds an instance's descendants, in this app's store and by asking other apps."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from perdure.wire import state_pb2 as st
from perdure_sidecar.core import children, tampering
from perdure_sidecar.core.errors import Unavailable, Unsupported
from perdure_sidecar.core.instance import OVER, Instance
from perdure_sidecar.core.records import Status, Summary
from perdure_sidecar.core.restore import read_header
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.instances.reads import read_instance, read_newest
from perdure_sidecar.stores.protocol import Query

MAX_EARLIER_CHILDREN = 10_000
"""A tree shows this many of a workflow's newest children in each app, and as many running ones."""

_Ask: TypeAlias = Callable[[st.Command], Awaitable[st.Reply]]


class _Branch(NamedTuple):
    app_id: str
    instance_id: str
    parent_id: str
    parent_execution_id: str
    unsent: st.Start | None = None


async def read_tree(context: Context, command: st.Command, ask: _Ask) -> list[st.Relative]:
    """Parents before their children. An id that something else has since taken is left out."""
    own_app, tree = context.settings.policy.app_id, command.tree
    if tree.HasField("children"):
        return await _page_of_children(context, command.instance_id, tree.children)
    excused = (Unavailable,) if tree.skip_unreachable else ()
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
                relatives = [_relative(own_app, instance.summary, instance.header)]
                pending += _branches(instance, own_app)
                for child_app in instance.header.generations.child_apps:
                    with suppress(*excused):
                        pending += await _earlier_branches(instance, own_app, child_app, ask)
        if unsent is not None and not relatives:
            live = not unsent.HasField("then_terminate")
            relatives = [st.Relative(app_id=app_id, instance_id=instance_id, live=live)]
        found |= {(relative.app_id, relative.instance_id): relative for relative in relatives}
    return list(found.values())


async def _page_of_children(
    context: Context, parent_id: str, search: st.Children
) -> list[st.Relative]:
    app_id = context.settings.policy.app_id
    if search.only_id:
        child = await read_instance(context.store, search.only_id)
        if child and tampering.hides_parent(child.header):
            raise tampering.refusal(child.header)
        return [_relative(app_id, child.summary, child.header)] if child else []
    statuses = frozenset(Status) - OVER if search.only_live else None
    query = Query(statuses, search.created_from or None, parent_id=parent_id)
    before = (search.before_at, search.before_id) if search.before_id else None
    limit = max(1, min(search.limit, MAX_EARLIER_CHILDREN))
    rows = await read_newest(context.store, query, before, limit)
    return [_relative(app_id, row, _header_of(row)) for row in rows]


def _header_of(row: Summary) -> st.Header:
    """An empty one if it cannot be read, so that this row does not hold up the rest of its page."""
    with suppress(Unsupported):
        return read_header(row) or st.Header()
    return st.Header()


def _is_child(instance: Instance, parent_id: str, parent_execution_id: str) -> bool:
    if known := instance.header.origin.execution_id:
        return known == parent_execution_id
    return instance.summary.parent_id == parent_id  # It may have been imported.


def _relative(app_id: str, row: Summary, header: st.Header) -> st.Relative:
    return st.Relative(
        app_id=app_id,
        instance_id=row.instance_id,
        execution_id=row.execution_id,
        live=row.status not in OVER,
        stalled=row.status == Status.STALLED,
        suspended=header.suspended,
        created_at=row.created_at,
        origin=header.origin if header.HasField("origin") else None,
        parent_first_execution_id=header.parent_first_execution_id,
        left_children=header.left_children,
    )


def _branches(parent: Instance, own_app: str) -> list[_Branch]:
    """The children of this execution, and those of any generation that are yet to be started."""
    started = [
        _Branch(child.app_id or own_app, child.instance_id, parent.id, parent.execution_id)
        for child in parent.ledger.children.values()
    ]
    unsent = [
        _Branch(
            sent.app_id, sent.instance_id, parent.id, sent.start.origin.execution_id, sent.start
        )
        for _, sent in children.unanswered_starts(parent)
    ]
    unsent_ids = {branch[:4] for branch in unsent}
    return [branch for branch in started if branch[:4] not in unsent_ids] + unsent


async def _earlier_branches(
    parent: Instance, own_app: str, app_id: str, ask: _Ask
) -> list[_Branch]:
    found = []
    for only_live in (False, True):
        search = st.Children(limit=MAX_EARLIER_CHILDREN, only_live=only_live)
        tree = children.search_for(parent, own_app, search)
        page = (await ask(st.Command(app_id=app_id, instance_id=parent.id, tree=tree))).tree
        found += children.matching(search, page)
        if len(page) < search.limit:
            break
    return [
        _Branch(app_id, child.instance_id, parent.id, child.origin.execution_id)
        for child in found
        if child.origin.execution_id not in ("", parent.execution_id)
    ]
