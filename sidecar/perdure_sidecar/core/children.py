"""Passes a recursive terminate or purge on to the children of every generation.

It goes through the outbox, in the commit that applies it, so it finishes whatever becomes of the
caller or the sidecar. Each child then passes it on in the same way.

A workflow keeps no list of its earlier generations' children, which would grow for ever. It keeps
the apps that they ran in, and asks each app's store for them, a page at a time.
"""

from collections.abc import Iterable, Sequence
from copy import copy

from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import generations
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Instance, origin_key

PAGE = 256
NO_EXECUTION = "-"
"""Makes a release that knows no `Purge.only_from` or `Tree.children` find nothing to act on."""


def origin_of(draft: Draft, action_id: int) -> st.Origin:
    return st.Origin(
        app_id=draft.policy.app_id,
        instance_id=draft.id,
        execution_id=draft.execution_id,
        action_id=action_id,
    )


def started_apps(draft: Draft, action_ids: Iterable[int]) -> list[str]:
    """The apps in which any of these children of this execution are known to have started."""
    own, unanswered = draft.policy.app_id, draft.backlog.requests
    started = (i for i in action_ids if origin_key(own, draft.execution_id, i) not in unanswered)
    return sorted({draft.ledger.children[i].app_id or own for i in started})


def remember_apps(draft: Draft, app_ids: Iterable[str]) -> None:
    known = draft.header.generations.child_apps
    if new := [app_id for app_id in app_ids if app_id not in known]:
        known.extend(new)


def note_started(draft: Draft, sent: st.Command) -> None:
    """A child has started. The generation that asked for it may have ended meanwhile."""
    if _starts_own_child(draft, sent) and sent.start.origin.execution_id != draft.execution_id:
        remember_apps(draft, [sent.app_id])


def has_had_any(draft: Draft) -> bool:
    return bool(
        draft.ledger.children or draft.header.generations.child_apps or unanswered_starts(draft)
    )


def terminate(draft: Draft, event: pb.ExecutionTerminatedEvent) -> None:
    """Finished children are asked too, since they may have left children of their own running."""
    ledger = draft.ledger
    finished = (i for i in ledger.children if i not in ledger.open_children)
    apps = dict.fromkeys([*draft.header.generations.child_apps, *started_apps(draft, finished)])
    terminate_open(draft, event)
    for number, unsent in unanswered_starts(draft):
        unsent.start.then_terminate.CopyFrom(event)
        draft.send(unsent, in_place_of=number)
        # It may exist already, with only the reply lost, so it gets a terminate as well.
        origin = unsent.start.origin
        if origin.execution_id != draft.execution_id or not draft.live:
            onward = st.Terminate(event=event, only_from=origin)
            _send(draft, unsent.app_id, unsent.instance_id, st.Command(terminate=onward))
    for app_id in apps:
        _search(draft, app_id, st.Children(then_terminate=event))


def terminate_open(draft: Draft, event: pb.ExecutionTerminatedEvent) -> None:
    for action_id, child in draft.ledger.open_children.items():
        onward = st.Terminate(event=event, only_from=origin_of(draft, action_id))
        _send(draft, child.app_id, child.instance_id, st.Command(terminate=onward))


def purge(draft: Draft, force: bool) -> None:
    unstarted = [unsent for _, unsent in unanswered_starts(draft)]
    unsure = {unsent.receipt for unsent in unstarted}
    targets = [(unsent.app_id, unsent.instance_id, unsent.start.origin) for unsent in unstarted]
    targets += (
        (*child, origin_of(draft, action_id))
        for action_id, child in draft.ledger.children.items()
        if origin_key(draft.policy.app_id, draft.execution_id, action_id) not in unsure
    )
    for index, (app_id, instance_id, origin) in enumerate(targets):
        onward = purge_of(origin, NO_EXECUTION, force)
        onward.start_withdrawn = force and index < len(unstarted)
        _send(draft, app_id, instance_id, st.Command(purge=onward))
    for app_id in draft.header.generations.child_apps:
        _search(draft, app_id, st.Children(then_purge=st.Purge(force=force)))


def abandon(draft: Draft) -> None:
    """Withdraws the starts and terminates that a forced purge makes pointless."""
    terminates = [n for n, message in draft.outbox.items() if message.kind == "terminate"]
    for number in terminates + [number for number, _ in unanswered_starts(draft)]:
        draft.drop_message(number)


def purge_of(origin: st.Origin | None, execution_id: str, force: bool) -> st.Purge:
    """The purge of one descendant, which spares whatever else has taken its id."""
    return st.Purge(
        force=force,
        abandon_children=force,
        recursive=True,
        only_from=origin,
        only_execution=execution_id,
    )


def search_for(parent: Instance | Draft, own_app: str, search: st.Children) -> st.Tree:
    search.parent_app_id = own_app
    search.parent_execution_ids[:] = [generations.first_execution_id(parent), parent.execution_id]
    return st.Tree(children=search, parent_execution_id=NO_EXECUTION)


def matching(search: st.Children, found: Iterable[st.Relative]) -> list[st.Relative]:
    """Leaves out the children of other workflows that have had the parent's id, in any app."""
    ours = ("", *search.parent_execution_ids)  # An imported child may know of no execution.
    return [
        child
        for child in found
        if child.origin.app_id == search.parent_app_id
        and (child.parent_first_execution_id or child.origin.execution_id) in ours
    ]


def page_found(draft: Draft, sent: st.Command, page: Sequence[st.Relative]) -> None:
    """Passes the terminate or the purge on to one page of children, and asks for the next."""
    search = sent.tree.children
    for child in matching(search, page):
        if search.HasField("then_purge"):
            onward = purge_of(child.origin, child.execution_id, search.then_purge.force)
            _send(draft, sent.app_id, child.instance_id, st.Command(purge=onward))
        elif child.live or child.left_children:
            ending = st.Terminate(event=search.then_terminate, only_from=child.origin)
            _send(draft, sent.app_id, child.instance_id, st.Command(terminate=ending))
    if search.only_id:
        return
    for child in page:
        # A full read recovers a damaged header, and is retried while one is in a newer format.
        if not child.HasField("origin"):
            again = copy(sent)
            again.tree.children.only_id = child.instance_id
            draft.send(again)
    if len(page) == search.limit:
        search.newest = search.newest or page[0].created_at
        search.before_at, search.before_id = page[-1].created_at, page[-1].instance_id
        draft.send(sent)
    elif search.before_id:
        # A child that continued as new between two pages has moved ahead of the first one.
        search.created_from = search.newest + 1
        search.newest, search.before_at, search.before_id = 0, 0, ""
        draft.send(sent)


def _search(draft: Draft, app_id: str, search: st.Children) -> None:
    search.limit = PAGE
    _send(draft, app_id, draft.id, st.Command(tree=search_for(draft, draft.policy.app_id, search)))


def _send(draft: Draft, app_id: str, instance_id: str, command: st.Command) -> None:
    command.app_id, command.instance_id = app_id or draft.policy.app_id, instance_id
    draft.send(command)


def unanswered_starts(state: Instance | Draft) -> list[tuple[int, st.Command]]:
    """The starts of its children that are still in the outbox, by their numbers there."""
    starts = ((n, m.command()) for n, m in state.outbox.items() if m.kind == "start")
    return [(number, command) for number, command in starts if _starts_own_child(state, command)]


def _starts_own_child(state: Instance | Draft, command: st.Command) -> bool:
    start = command.start
    parent = start.parent_first_execution_id or start.origin.execution_id
    return bool(parent) and not start.origin.detached and generations.is_named_by(state, parent)
