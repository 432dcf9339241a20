"""What placement keeps in etcd.

A sidecar holds a lease only while it is in its app's record, so any scheduler can tell who is live
by watching `APPS_PREFIX`. Until `SETTLED_KEY` exists, records may be missing after a wipe.
"""

from contextlib import suppress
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
    """An app's record in etcd is damaged, or is in a later release's format.

    The leader keeps the record and goes on placing other apps. It logs the message, which gives the
    cause and the remedy, and sends it to that app's sidecars.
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
    """Raises `UnreadableRecord`."""
    name = repr(entry.key.decode(errors="replace"))
    with suppress(DecodeError, ValueError):
        # Only the first field is the same in every format.
        if (found := pb.StoredSettled.FromString(entry.value).format) > FORMAT:
            raise UnreadableRecord(
                f"The etcd key {name} has format {found}, and this scheduler reads up to "
                f"{FORMAT}. Upgrade it."
            )
        stored = pb.StoredApp.FromString(entry.value)
        app, table = Identity(stored.namespace, stored.app_id), decode_table(stored.table)
        consistent = key_of(app) == entry.key and len(stored.since) == len(table.members)
        if consistent and table.version < 2**63:
            return Record(app, stored.store, table, tuple(stored.since))
    raise UnreadableRecord(
        f"The etcd key {name} is damaged. Delete it: it is rebuilt from what the sidecars report."
    )
