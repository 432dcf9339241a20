"""Makes a repeated command harmless.

A sender that gets no reply sends the command again, and the first copy may still arrive after the
second. So a command that must not be applied twice carries a key and an expiry. Its target keeps
the reply under that key until every copy has expired, even if the instance is purged.

A request to start a child, a detached workflow or another app's activity is resent with a new
expiry for as long as it is in the sender's outbox. Its receipt is therefore kept until the sender
acknowledges the notice that the work has ended, which removes the request from that outbox. An
event that a workflow sends is treated in the same way, and its notice goes out at once.
"""

from perdure.instants import after
from perdure.wire import state_pb2 as st
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import PayloadTampered, Unavailable, WorkflowError
from perdure_sidecar.core.instance import origin_key

CLOCK_TOLERANCE = 120.0
"""Seconds by which any two hosts' clocks may differ."""
COMMAND_LIFETIME = CLOCK_TOLERANCE + 30
RECEIPT_LIFETIME = 2 * COMMAND_LIFETIME


def earlier_reply(draft: Draft, command: st.Command) -> st.Reply | None:
    if not command.receipt:
        return None
    if known := draft.receipts.get(command.receipt):
        return st.Reply.FromString(known.reply)
    if command.expires_at < draft.now:
        raise Unavailable(
            "A request from another sidecar arrived too late to be safe. If this persists, check "
            "that the hosts' clocks agree to within two minutes."
        )
    return None


def remember(draft: Draft, command: st.Command, reply: st.Reply) -> None:
    if command.receipt:
        from_outbox = command.start.HasField("origin") or command.HasField("activity")
        pinned = (from_outbox or command.HasField("sender")) and not reply.error
        until = None if pinned else after(draft.now, RECEIPT_LIFETIME)
        draft.keep_receipt(command.receipt, reply, until)
        if pinned and command.HasField("sender"):
            sender = command.sender
            notice = st.Notice(execution_id=sender.execution_id, action_id=sender.action_id)
            draft.send(
                st.Command(app_id=sender.app_id, instance_id=sender.instance_id, notice=notice)
            )


def forestall(draft: Draft, origin: st.Origin) -> None:
    """Makes a start that was withdrawn do nothing, in case a copy of it is still on its way."""
    key = origin_key(origin.app_id, origin.execution_id, origin.action_id)
    if key not in draft.receipts and not draft.damage:
        draft.keep_receipt(key, st.Reply(), after(draft.now, RECEIPT_LIFETIME))


def release(draft: Draft, key: str) -> None:
    if key in draft.receipts:
        draft.keep_receipt(key, st.Reply(), after(draft.now, RECEIPT_LIFETIME))


def refusal_reply(refusal: WorkflowError) -> st.Reply:
    return st.Reply(error=type(refusal).__name__, message=str(refusal))


def raise_refusal(reply: st.Reply) -> None:
    if reply.error:
        known = (*WorkflowError.__subclasses__(), *Unavailable.__subclasses__(), PayloadTampered)
        kinds = {kind.__name__: kind for kind in known}
        raise kinds.get(reply.error, WorkflowError)(reply.message)
