"""Applies the app's WorkflowAccessPolicies to the commands that other apps send."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from google.protobuf.message import DecodeError

from perdure.transport import Identity
from perdure.wire import state_pb2 as st
from perdure.wire import taskhub_pb2 as pb
from perdure_sidecar.core import access, propagation, receipts
from perdure_sidecar.core.access import Access, Request
from perdure_sidecar.core.errors import Unavailable, WorkflowAccessPolicyDenied
from perdure_sidecar.runtime.commands.trees import MAX_EARLIER_CHILDREN
from perdure_sidecar.runtime.context import Context
from perdure_sidecar.runtime.engine import Engine
from perdure_sidecar.runtime.instances.reads import read_snapshot
from perdure_sidecar.signing.signer import BadSignature, Signer

NO_MTLS = "NoMutualTLS"

_Chunks = Sequence[pb.PropagatedHistoryChunk]


class Caller(NamedTuple):
    """The other app. Without mTLS its ID is only its own word, and no rule applies to it."""

    app_id: str
    verified: bool


class AccessGate:
    """Performs another app's command if a policy allows it. `Forwarding` calls it.

    Every call between apps arrives here, on either path, while the app has a policy or signs. A
    denial writes nothing, and is a lasting refusal, so its sender does not try again.
    """

    def __init__(self, context: Context, engine: Engine) -> None:
        self._context = context
        self._engine = engine

    async def perform(self, command: st.Command, caller: Caller) -> st.Reply:
        signed, policies = self._verify_history(command, caller), self._context.settings.access
        if policies is None:
            return await self._engine.perform(command)
        kind, tree = command.WhichOneof("kind"), command.tree
        if kind in access.REPLIES or kind in access.REPAIRS:
            return await self._about_accepted_work(command, caller)
        if kind not in access.OPERATIONS:
            if caller.app_id:
                return receipts.refusal_reply(WorkflowAccessPolicyDenied(access.DENIED))
            return await self._engine.perform(command)  # An older replica sent it, without mTLS.
        if tree.HasField("children"):
            return st.Reply(tree=await self._own_children(command, caller))
        if tree.parent_id or tree.parent_execution_id:
            return await self._own_branch(command, caller, policies)

        name = await self._name_for(command)
        command.checked_name = name
        parents = (command.terminate.only_from.app_id, command.purge.only_from.app_id)
        if not name and caller.app_id and caller.app_id in parents:
            return await self._without_a_rule(command)  # Its child is gone, or was never started.
        request = _request(command, caller, name)
        if why := _why_denied(policies, caller, request, signed):
            return await self._deny(command, caller, policies, request, why)
        self._context.metrics.access_allowed.add(caller.app_id, request.type, request.operation)
        reply = await self._engine.perform(command)
        if reply.state.name not in ("", name):  # Another workflow has taken the ID meanwhile.
            request = request._replace(name=reply.state.name)
            if why := _why_denied(policies, caller, request):
                return await self._deny(command, caller, policies, request, why)
        return reply

    def _verify_history(self, command: st.Command, caller: Caller) -> _Chunks:
        """Returns the propagated chunks that their apps have signed, if this app signs too.

        mTLS vouches for the caller's own. Any other chunk without a true signature is left out.
        """
        signer, chunks = self._context.signer, propagation.history_in(command).chunks
        signed: list[pb.PropagatedHistoryChunk] = []
        if signer is None:
            return signed
        for index, chunk in reversed(list(enumerate(chunks))):
            if not (flaw := _flaw_of(chunk, signer)):
                signed.insert(0, chunk)
            elif chunk.appId != caller.app_id:
                self._context.log.report(
                    f"propagated history verification failed for a call from {caller.app_id!r}",
                    f"the part that names app {chunk.appId!r} is left out, because {flaw}",
                    command.instance_id,
                )
                del chunks[index]
        return signed

    async def _name_for(self, command: st.Command) -> str:
        if command.HasField("start"):
            return command.start.event.name
        if command.HasField("activity"):
            return command.activity.scheduled.taskScheduled.name
        return await self._stored_name(access.subject_of(command))

    async def _stored_name(self, instance_id: str) -> str:
        snapshot = await read_snapshot(self._context.store, instance_id, ())
        return snapshot.summary.name if snapshot else ""

    async def _deny(
        self, command: st.Command, caller: Caller, policies: Access, request: Request, why: str
    ) -> st.Reply:
        if command.wait.until == st.Wait.STARTED_IF_POSSIBLE:
            return st.Reply()  # It follows a start, which stands.
        if command.receipt:  # What was accepted before the policy changed is under way.
            earlier = partial(receipts.earlier_reply, command=command)
            if reply := await self._engine.examine(command.instance_id, earlier):
                reply.store_id = self._context.settings.policy.store_id
                return reply
        if policies.incomplete:
            raise Unavailable(
                f"App {self._context.settings.policy.app_id!r} has an invalid "
                "WorkflowAccessPolicy, and takes only what a valid one allows. Correct that policy."
            )
        verified = caller.app_id if caller.verified else ""
        self._context.metrics.access_denied.add(verified, request.type, request.operation)
        self._context.log.report(
            f"an access policy denied app {verified!r} the operation {request.operation}",
            f"{why} for the {request.type} {request.name!r}",
            access.subject_of(command),
        )
        if command.HasField("wait"):  # Its sender would take any reply for "not yet".
            raise access.denial(request, command)
        return receipts.refusal_reply(access.denial(request, command))

    async def _about_accepted_work(self, command: st.Command, caller: Caller) -> st.Reply:
        """No rule is needed for it. Without mTLS, there is no telling whose work it is."""
        is_reply = command.WhichOneof("kind") in access.REPLIES
        is_probe = command.HasField("notice") and not command.notice.ByteSize()
        if (caller.verified or not is_reply) and not is_probe:
            is_its_own = access.is_reply_of if is_reply else access.is_repair_of
            check = partial(is_its_own, command=command, caller=caller.app_id)
            if not await self._engine.examine(command.instance_id, check):
                return receipts.refusal_reply(WorkflowAccessPolicyDenied(access.DENIED))
        return await (self._without_a_rule(command) if is_reply else self._engine.perform(command))

    async def _without_a_rule(self, command: st.Command) -> st.Reply:
        """It is harmless to repeat, so it needs no receipt. With one, any app could write to any
        instance, and make a later request under the same key pass for a repeat."""
        command.ClearField("receipt")
        return await self._engine.perform(command)

    async def _own_branch(self, command: st.Command, caller: Caller, policies: Access) -> st.Reply:
        """A parent may learn whether its child still runs, and whether it could purge it."""
        reply = await self._engine.perform(command)
        if not reply.tree or reply.tree[0].origin.app_id != caller.app_id:
            return st.Reply()
        request = _request(command, caller, await self._stored_name(command.instance_id))
        if _why_denied(policies, caller, request):
            for relative in reply.tree:
                relative.purge_denied = True
        return reply

    async def _own_children(self, command: st.Command, caller: Caller) -> list[st.Relative]:
        """Fills the page with the caller's own, since a short page tells it that no more follow."""
        search = command.tree.children
        limit = max(1, min(search.limit, MAX_EARLIER_CHILDREN))
        # A page shows no origin for a damaged child, and its parent then asks for that one alone.
        owners = (caller.app_id,) if search.only_id else (caller.app_id, "")
        found: list[st.Relative] = []
        while True:
            page = (await self._engine.perform(command)).tree
            found += (child for child in page if child.origin.app_id in owners)
            if search.only_id or len(page) < limit or len(found) >= limit:
                return found[:limit]
            search.before_at, search.before_id = page[-1].created_at, page[-1].instance_id


def _flaw_of(chunk: pb.PropagatedHistoryChunk, signer: Signer) -> str:
    if not chunk.rawSignatures:
        return "it is not signed. Enable WorkflowHistorySigning in that app"
    try:
        digest, signature = propagation.digest_of(chunk), propagation.signature_of(chunk)
        author = Identity(signer.identity.namespace, chunk.appId)
        signer.verify(propagation.SIGNING_PURPOSE, digest, signature, by=author)
    except DecodeError:
        return "it cannot be read"
    except BadSignature as error:
        return str(error)
    return ""


def _request(command: st.Command, caller: Caller, name: str) -> Request:
    kind = str(command.WhichOneof("kind"))
    what = access.ACTIVITY if kind == "activity" else access.WORKFLOW
    return Request(caller.app_id, what, access.OPERATIONS[kind], name)


def _why_denied(policies: Access, caller: Caller, request: Request, signed: _Chunks = ()) -> str:
    return policies.why_denied(request, signed) if caller.verified else NO_MTLS
