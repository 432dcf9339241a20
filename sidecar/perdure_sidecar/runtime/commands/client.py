"""What clients can ask for: starts, events, reads, waits, terminates, purges and reruns."""

import asyncio
import base64
import binascii
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from google.protobuf.message import DecodeError, Message

from perdure.instants import from_timestamp
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import access, children, generations, intake, limits, names, tampering
from perdure_sidecar.core.commands import not_finished
from perdure_sidecar.core.envelopes import may_hold_one
from perdure_sidecar.core.errors import (
    InvalidRequest,
    NoSuchInstance,
    NotFinished,
    NotFound,
    TooLarge,
    Unavailable,
    Unsupported,
    WorkflowAccessPolicyDenied,
    WorkflowError,
)
from perdure_sidecar.core.history import parse_chunks
from perdure_sidecar.core.messages import copy_fields, text
from perdure_sidecar.core.receipts import raise_refusal
from perdure_sidecar.core.records import TERMINAL, UNREADABLE, Section, Status, Summary
from perdure_sidecar.core.restore import UNDECRYPTABLE, is_encrypted, read_header
from perdure_sidecar.core.stalls import unreadable
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.dispatch.admission import Admission
from perdure_sidecar.runtime.instances import reads
from perdure_sidecar.runtime.instances.long_polls import satisfies
from perdure_sidecar.runtime.reconcile.reconciler import Reconciler
from perdure_sidecar.runtime.router import Router
from perdure_sidecar.stores.protocol import Query

PAGE = 1000
PURGES_AT_ONCE = 64
LONGEST_POLL_IN_RECHECKS = 6

_Address = tuple[str, str]
"""An app id and an instance id."""


class WorkflowClient:
    """What a client can ask of one app's workflows. `api/` gets it from `Engine.workflows`.

    It checks each request, and sends it as a command to the instance's owner. A call that changes
    something returns once the change is durable, and a refusal is raised as a `WorkflowError`.
    """

    def __init__(
        self,
        context: Context,
        router: Router,
        admission: Admission,
        reconciler: Reconciler,
        app_id: str,
    ) -> None:
        self.app_id = app_id
        self._is_local = app_id == context.settings.policy.app_id
        self._context = context
        self._store = context.store
        self._router = router
        self._admission = admission
        self._reconciler = reconciler

    def new_id(self) -> str:
        return self._context.new_id()

    async def start(self, request: pb.CreateInstanceRequest, wait: float = 0) -> str:
        """Then waits up to `wait` seconds for the first turn, if that can come."""
        instance_id = request.instanceId
        with self._measured("create_workflow"):
            names.check_instance(instance_id, request.name)
            self._check_size(request)
            intake.admit(request)
            if self._is_local:
                self._admission.check(request.name)
            command = self._command(instance_id)
            command.start.unique = request.enforceUniqueInstanceId
            copy_fields(
                request,
                command.start.event,
                *("name", "input", "scheduledStartTimestamp", "parentTraceContext"),
            )
            await self._send(command)
        policy = self._context.settings.policy
        if (
            self._is_local
            and policy.workflow_policies
            and policy.for_workflow(request.name).rate_limit
        ):
            wait = 0  # Or the rate would hold up the client, and not only the workflow.
        if wait > 0 and not request.HasField("scheduledStartTimestamp"):
            started = st.Wait(until=st.Wait.STARTED_IF_POSSIBLE, seconds=wait)
            with suppress(Unavailable):  # The start stands whatever happens to the wait.
                await self._poll(instance_id, started)
        return instance_id

    async def get(
        self, instance_id: str, payloads: bool, *, restored: bool = True
    ) -> pb.WorkflowState | None:
        intake.apply(intake.INSTANCE_ID, instance_id)
        command = self._command(instance_id)
        command.read.CopyFrom(st.Read(payloads=payloads, envelopes=not restored))
        reply = await self._send(command)
        if self._is_local and reply.state.workflowStatus == pb.ORCHESTRATION_STATUS_PENDING:
            self._reconciler.redrive_if_overdue(reply.state)
        return reply.state if reply.HasField("state") else None

    async def retry(self, instance_id: str) -> None:
        """Tries a stalled workflow again now. It stalls again if the cause is still there."""
        await self._add_event(instance_id, st.Command(retry=st.Retry()))

    async def resolve(self, instance_id: str, resolve: st.Resolve) -> None:
        """Gives an open activity its outcome by hand, and frees the slot that it holds."""
        if resolve.HasField("error"):
            resolve.error = limits.cut(resolve.error)
        await self._add_event(instance_id, st.Command(resolve=resolve))

    async def wait_for_start(self, instance_id: str, payloads: bool) -> pb.WorkflowState | None:
        """Both waits outlast an unknown id, and return None if the workflow that they saw goes."""
        return await self._wait(instance_id, st.Wait(until=st.Wait.STARTED, payloads=payloads))

    async def wait_for_completion(
        self, instance_id: str, payloads: bool
    ) -> pb.WorkflowState | None:
        return await self._wait(instance_id, st.Wait(until=st.Wait.ENDED, payloads=payloads))

    async def raise_event(self, instance_id: str, name: str, payload: str | None) -> None:
        event = pb.EventRaisedEvent(name=name, input=text(payload))
        names.check_event(name)
        await self._add_event(instance_id, st.Command(event=event))

    async def raise_event_or_start(
        self, request: pb.CreateInstanceRequest, name: str, payload: str | None
    ) -> bool:
        """One commit starts the workflow, unless one is live, and raises the event.

        Returns whether it started the workflow.
        """
        command = self._command(request.instanceId)
        asked = command.event_or_start
        with self._measured("add_event"):
            names.check_instance(request.instanceId, request.name)
            names.check_event(name)
            intake.admit(request)
            asked.event.CopyFrom(pb.EventRaisedEvent(name=name, input=text(payload)))
            asked.start.unique = request.enforceUniqueInstanceId
            copy_fields(request, asked.start.event, "name", "input")
            self._check_size(command)
            self._admission.check(request.name)
            return (await self._send(command)).started

    async def terminate(
        self, instance_id: str, output: str | None, recursive: bool, execution_id: str = ""
    ) -> None:
        """Given the id of its first execution, this and `purge` spare any other workflow."""
        event = pb.ExecutionTerminatedEvent(input=text(output), recurse=recursive)
        await self._add_event(
            instance_id,
            st.Command(terminate=st.Terminate(event=event, only_execution=execution_id)),
        )

    async def suspend(self, instance_id: str, reason: str | None) -> None:
        event = pb.ExecutionSuspendedEvent(input=text(limits.cut(reason) if reason else None))
        await self._add_event(instance_id, st.Command(suspend=event))

    async def resume(self, instance_id: str, reason: str | None) -> None:
        event = pb.ExecutionResumedEvent(input=text(limits.cut(reason) if reason else None))
        await self._add_event(instance_id, st.Command(resume=event))

    async def purge(
        self, instance_id: str, recursive: bool, force: bool, execution_id: str = ""
    ) -> int:
        with self._measured("purge_workflow"):
            return len(await self._purge(instance_id, recursive, force, execution_id))

    async def purge_matching(
        self, selection: pb.PurgeInstanceFilter, recursive: bool, force: bool
    ) -> int:
        """With no status named, every finished one. Those that cannot be purged are skipped."""

        async def purge_one(row: Summary) -> list[_Address]:
            # The store has already warned of a row that it cannot read, or that is too new.
            with suppress(NoSuchInstance, NotFinished, Unsupported, WorkflowAccessPolicyDenied):
                if row.execution_id != UNREADABLE:
                    only = generations.first_execution_of_row(row)
                    return await self._purge(row.instance_id, recursive, force, only)
            return []

        if not self._is_local:
            raise Unsupported(
                f"A purge by filter stays within one app. Ask a sidecar of {self.app_id!r}."
            )
        intake.admit(selection)
        query, after, purged = _query(selection), None, 0
        with self._measured("purge_workflow"):
            while page := await reads.read_page(self._store, query, after, PURGES_AT_ONCE):
                purged += len(set().union(*await asyncio.gather(*map(purge_one, page))))
                after = page[-1].instance_id
        return purged

    async def rerun(self, request: pb.RerunWorkflowFromEventRequest) -> str:
        names.check_name("source instance ID", request.sourceInstanceID)
        new_id = request.newInstanceID or self.new_id()
        intake.admit(request)
        if new_id == request.sourceInstanceID:
            raise InvalidRequest("The new instance ID is the same as the source's. Give another.")
        self._check_size(request)
        command = self._command(new_id)
        command.rerun.CopyFrom(request)
        with self._measured("create_workflow"):
            await self._send(command)
        return new_id

    async def history(
        self, instance_id: str, *, restored: bool = True
    ) -> pb.GetInstanceHistoryResponse:
        intake.apply(intake.INSTANCE_ID, instance_id)
        snapshot = await reads.read_snapshot(self._store, instance_id, (Section.HISTORY,))
        if snapshot is None:
            raise NotFound(f"workflow instance {instance_id!r} not found")
        if self._context.signer:
            tampering.check_readable(instance_id, read_header(snapshot.summary))
        chunks = snapshot.entries[Section.HISTORY].values()
        if any(map(is_encrypted, chunks)):
            raise WorkflowError(unreadable(UNDECRYPTABLE).description)
        try:
            events = parse_chunks(chunks)
        except DecodeError:
            raise WorkflowError(
                f"The stored history of {instance_id!r} is damaged. Restore the state store from a "
                "backup, or terminate and purge this instance."
            ) from None
        history = pb.GetInstanceHistoryResponse(events=events)
        if restored and any(map(may_hold_one, chunks)):
            await self._context.payloads.restore(history)
        return history

    async def explain(self, instance_id: str) -> st.Explanation:
        names.check_name("instance ID", instance_id)
        command = self._command(instance_id)
        command.explain.SetInParent()
        return (await self._send(command)).explanation

    async def tree(self, instance_id: str, skip_unreachable: bool) -> list[st.Relative]:
        """The instance and then its descendants, in every app. Empty if it does not exist."""
        names.check_name("instance ID", instance_id)
        command = self._command(instance_id)
        command.tree.CopyFrom(st.Tree(skip_unreachable=skip_unreachable))
        return list((await self._send(command)).tree)

    async def list_ids(
        self, page_size: int | None, token: str | None, prefix: str = ""
    ) -> tuple[list[str], str | None]:
        """A page also ends once it is large, whatever its size was to be."""
        intake.apply(intake.CONTINUATION_TOKEN, token or "")
        intake.apply(intake.ID_PREFIX, prefix)
        after, ids, size = _position(token), list[str](), 0
        # One more than is asked for tells whether there is another page.
        while not page_size or len(ids) <= page_size:
            limit = min(PAGE, page_size + 1 - len(ids)) if page_size else PAGE
            page = await reads.read_page(self._store, Query(id_prefix=prefix or None), after, limit)
            ids += (row.instance_id for row in page)
            if len(page) < limit:
                return ids, None
            after, size = ids[-1], size + sum(len(row.instance_id.encode()) for row in page)
            if size > limits.MAX_LISTED_ID_BYTES:
                break
        del ids[page_size or len(ids) :]
        return ids, base64.urlsafe_b64encode(ids[-1].encode()).decode()

    def _command(self, instance_id: str) -> st.Command:
        return st.Command(app_id=self.app_id, instance_id=instance_id)

    async def _send(self, command: st.Command) -> st.Reply:
        reply = await self._router.send(command)
        raise_refusal(reply)
        return reply

    async def _add_event(self, instance_id: str, command: st.Command) -> None:
        with self._measured("add_event"):
            names.check_name("instance ID", instance_id)
            self._check_size(command)
            command.MergeFrom(self._command(instance_id))
            await self._send(command)

    async def _poll(self, instance_id: str, wait: st.Wait) -> pb.WorkflowState | None:
        command = self._command(instance_id)
        command.wait.CopyFrom(wait)
        reply = await self._router.send(command, timeout=0)
        return reply.state if reply.HasField("state") else None

    async def _wait(self, instance_id: str, wait: st.Wait) -> pb.WorkflowState | None:
        names.check_name("instance ID", instance_id)
        recheck, backoff = self._context.settings.periods.wait_recheck, self._context.backoff()
        while True:
            wait.seconds = min(wait.seconds + recheck, LONGEST_POLL_IN_RECHECKS * recheck)
            try:
                state = await self._poll(instance_id, wait)
            except NoSuchInstance:
                return None
            except Unavailable:
                await asyncio.sleep(backoff.next())
                if not self._is_local:
                    continue
                # With no owner to ask, the store still knows.
                state = await self.get(instance_id, wait.payloads)
                if wait.HasField("seen_created_at") and not await self._is_there(instance_id, wait):
                    return None
            if state is None:  # An earlier release answers so, and does not keep generations.
                wait.ClearField("seen_created_at")
            elif satisfies(state.workflowStatus, wait):
                return state
            else:
                wait.seen_created_at = from_timestamp(state.createdTimestamp)

    async def _is_there(self, instance_id: str, wait: st.Wait) -> bool:
        snapshot = await reads.read_snapshot(self._store, instance_id, ())
        return snapshot is not None and generations.is_generation(
            snapshot.summary, wait.seen_created_at
        )

    async def _purge(
        self, instance_id: str, recursive: bool, force: bool, execution_id: str = ""
    ) -> list[_Address]:
        """Checks the whole tree first. The root's commit then makes the rest certain to follow."""
        names.check_name("instance ID", instance_id)
        tree = await self.tree(instance_id, force) if recursive else []
        for relative in () if force else tree:
            if relative.live and not (relative is tree[0] and relative.stalled):
                raise not_finished(relative.instance_id)
            if relative.purge_denied:
                raise WorkflowAccessPolicyDenied(
                    f"{access.DENIED}: app {relative.app_id!r} does not allow the purge of the "
                    f"descendant {relative.instance_id!r}. Purge it in that app first, or purge "
                    "without descendants."
                )
        purge = st.Purge(force=force, recursive=recursive, only_execution=execution_id)
        purge.abandon_children = force and recursive
        if not await self._purge_one(self.app_id, instance_id, purge):
            return []
        # One that is yet to be started has no execution, and what holds its id is somebody else's.
        below = [each for each in tree[1:] if each.execution_id and not each.purge_denied]
        return [(self.app_id, instance_id), *await self._purge_descendants(below, force)]

    async def _purge_descendants(self, tree: list[st.Relative], force: bool) -> list[_Address]:
        """Their parents' outboxes do this too. Doing it here lets the caller find them gone."""
        purged, away = [], set()
        for relative in tree:
            address = relative.app_id, relative.instance_id
            origin = relative.origin if relative.HasField("origin") else None
            purge = children.purge_of(origin, relative.execution_id, force)
            try:
                if relative.app_id not in away:
                    await self._purge_one(*address, purge)
            except Unavailable:
                away.add(relative.app_id)
            except (NoSuchInstance, WorkflowAccessPolicyDenied):  # Its own parent may purge it.
                pass
            purged.append(address)
        return purged

    async def _purge_one(self, app_id: str, instance_id: str, purge: st.Purge) -> int:
        reply = await self._send(st.Command(app_id=app_id, instance_id=instance_id, purge=purge))
        return reply.purged

    def _check_size(self, request: Message) -> None:
        policy = self._context.settings.policy
        limit, size = policy.max_request_size, request.ByteSize()
        if 0 < limit < size:
            setting = "payloadOffload.maxDispatchSize" if policy.offload else "--max-body-size"
            raise TooLarge(
                f"The request has {size} bytes, and the limit is {limit}. Pass a reference to the "
                f"data, or raise {setting}."
            )

    @contextmanager
    def _measured(self, operation: str) -> Iterator[None]:
        clock, succeeded = self._context.clock, False
        began = clock.monotonic()
        try:
            yield
            succeeded = True
        finally:
            self._context.metrics.operation(operation, succeeded, clock.monotonic() - began)


def _query(selection: pb.PurgeInstanceFilter) -> Query:
    named = frozenset(status for status in Status if status.value in selection.runtimeStatus)
    start, end = (
        from_timestamp(getattr(selection, bound)) if selection.HasField(bound) else None
        for bound in ("createdTimeFrom", "createdTimeTo")
    )
    return Query(named - {Status.PURGED} if selection.runtimeStatus else TERMINAL, start, end)


def _position(token: str | None) -> str | None:
    try:
        return base64.b64decode(token, altchars=b"-_", validate=True).decode() if token else None
    except (binascii.Error, ValueError):
        raise InvalidRequest(
            "The continuation token is not one that this sidecar gave. List again without it."
        ) from None
