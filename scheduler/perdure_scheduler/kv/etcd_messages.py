"""Translation between `KeyValue`'s types and etcd's messages and errors."""

from typing import Any

import grpc
from aetcd import rpc

from perdure_scheduler.kv.protocol import (
    Change,
    Condition,
    HistoryLost,
    KeyValueError,
    LeaseExpired,
    Put,
    Refused,
    RevisionIs,
    StorageFull,
    Transaction,
    Unavailable,
)


class SignInNeeded(Unavailable):
    """etcd turned a call away for want of a valid token, and so applied none of it."""


_SIGN_IN_NEEDED = ("user name is empty", "invalid auth token", "revision of auth store is old")


def txn_request(transaction: Transaction) -> Any:
    request = rpc.TxnRequest()
    _fill(request, transaction)
    return request


def _fill(request: Any, transaction: Transaction) -> None:
    request.SetInParent()
    for condition in transaction.conditions:
        _fill_compare(request.compare.add(), condition)
    for operation in transaction.operations:
        slot = request.success.add()
        if isinstance(operation, Transaction):
            _fill(slot.request_txn, operation)
        elif isinstance(operation, Put):
            put = slot.request_put
            put.key, put.value, put.lease = operation
        else:
            slot.request_delete_range.key = operation.key


def _fill_compare(compare: Any, condition: Condition) -> None:
    compare.key = condition.key
    if isinstance(condition, RevisionIs):
        compare.target, compare.mod_revision = rpc.Compare.MOD, condition.revision
    else:
        compare.target, compare.value = rpc.Compare.VALUE, condition.value


def changes_in(response: Any, after: int) -> list[Change]:
    deleted = rpc.Event.DELETE
    return [
        Change(entry.key, None if event.type == deleted else entry.value, entry.mod_revision)
        for event in response.events
        if (entry := event.kv).mod_revision > after
    ]


def translate(error: grpc.aio.AioRpcError, endpoint: str) -> KeyValueError:
    code, details = error.code(), error.details() or ""
    if "database space exceeded" in details:
        return StorageFull()
    if any(words in details for words in _SIGN_IN_NEEDED):
        return SignInNeeded(
            f"etcd at {endpoint} asks for a user and a password. Give the scheduler "
            "--etcd-client-username and PERDURE_ETCD_PASSWORD."
        )
    if "invalid user ID or password" in details:
        return Unavailable(f"etcd at {endpoint} refused the user or the password. Correct them.")
    if code == grpc.StatusCode.PERMISSION_DENIED:
        return Unavailable(
            f"etcd at {endpoint} denied a permission. Give the scheduler's user the role root."
        )
    if code == grpc.StatusCode.OUT_OF_RANGE:
        return HistoryLost(details)
    if "lease not found" in details:
        return LeaseExpired(details)
    if code == grpc.StatusCode.INVALID_ARGUMENT or "larger than max" in details:
        return Refused(details)
    return Unavailable(f"etcd at {endpoint} failed: {details or code.name}")
