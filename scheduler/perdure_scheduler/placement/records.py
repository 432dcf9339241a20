"""What placement keeps in etcd.

A sidecar holds a lease only while it is in its app's record, so any scheduler can tell who is live
by watching `APPS_PREFIX`. Until `SETTLED_KEY` exists, records may be missing after a wipe.
"""

from dataclasses import dataclass
from urllib.parse import quote

from google.protobuf.message import DecodeError

from perdure.placement import Table
from perdure.placement_wire import decode_table, encode_table
from perdure.transport import Identity
from perdure.wire import placement_pb2 as pb
from perdure_scheduler.kv.protocol import Entry

FORMAT = 1

LEADER_KEY = b"perdure/placement/leader"
SETTLED_KEY = b"perdure/placement/settled"
APPS_PREFIX = b"perdure/placement/apps/"

SETTLED = pb.StoredSettled(format=FORMAT).SerializeToString()


class UnreadableRecord(Exception):
    """A placement key in etcd is damaged, or is in a later release's format.

    `PlacementService` logs the message, which gives the cause and the remedy.
    """


@dataclass(frozen=True, slots=True)
class Record:
    """An app's placement as etcd stores it, from which a new leader restores the `App`.

    `store` identifies the state store that the app's sidecars share.
    """

    app: Identity
    store: str
    table: Table
    since: tuple[int, ...]
    """For each member: the version since which it has been in every table."""


def key_of(app: Identity) -> bytes:
    return APPS_PREFIX + f"{quote(app.namespace, safe='')}/{quote(app.app_id, safe='')}".encode()


def encode_leader(scheduler_id: str, term_id: str) -> bytes:
    leader = pb.StoredLeader(format=FORMAT, scheduler_id=scheduler_id, term_id=term_id)
    return leader.SerializeToString()


def encode(record: Record) -> bytes:
    return pb.StoredApp(
        format=FORMAT,
        namespace=record.app.namespace,
        app_id=record.app.app_id,
        store=record.store,
        table=encode_table(record.table),
        since=record.since,
    ).SerializeToString()


def decode(entry: Entry) -> Record:
    check_format(entry)
    try:
        stored = pb.StoredApp.FromString(entry.value)
        table = decode_table(stored.table)
    except (DecodeError, ValueError):
        raise _damaged(entry) from None
    app = Identity(stored.namespace, stored.app_id)
    if len(stored.since) != len(table.members) or key_of(app) != entry.key:
        raise _damaged(entry)
    return Record(app, stored.store, table, tuple(stored.since))


def check_format(entry: Entry) -> None:
    try:
        found = pb.StoredSettled.FromString(entry.value).format
    except DecodeError:
        raise _damaged(entry) from None
    if found > FORMAT:
        raise UnreadableRecord(
            f"The etcd key {_name(entry)} has format {found}, and this scheduler reads up to "
            f"{FORMAT}. Upgrade it."
        )


def _damaged(entry: Entry) -> UnreadableRecord:
    return UnreadableRecord(
        f"The etcd key {_name(entry)} is damaged. Delete every key under perdure/placement/: "
        "they are rebuilt from what the sidecars report."
    )


def _name(entry: Entry) -> str:
    return repr(entry.key.decode(errors="replace"))
