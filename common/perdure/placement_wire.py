"""Placement's methods, and its tables as they are sent and stored."""

from perdure.placement import SHARD_COUNT, Member, Table
from perdure.wire import placement_pb2 as pb

ATTEND = "placement.Attend"
LEAVE = "placement.Leave"
LOOK_UP = "placement.LookUp"


def encode_table(table: Table) -> pb.Table:
    positions = {member.id: position for position, member in enumerate(table.members, 1)}
    return pb.Table(
        incarnation=table.incarnation,
        version=table.version,
        members=[pb.Member(id=member.id, address=member.address) for member in table.members],
        owners=[positions[owner.id] if owner else 0 for owner in table.owners],
    )


def decode_table(table: pb.Table) -> Table:
    """Raises `ValueError`."""
    members = tuple(Member(member.id, member.address) for member in table.members)
    if len(table.owners) != SHARD_COUNT or max(table.owners) > len(members):
        raise ValueError(f"a table must give each of {SHARD_COUNT} shards to one of its members")
    owners = tuple(members[position - 1] if position else None for position in table.owners)
    return Table(table.incarnation, table.version, members, owners)
