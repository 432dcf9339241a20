"""Placement: which sidecar of an app owns which shards.

**One scheduler leads.** It holds a 2 s lease in etcd, renewed every 0.5 s, and answers only while
that lease is sure to hold. Every write is conditional on it. Each app's table is stored, and
written only when it changes; heartbeats are not stored.

**A sidecar keeps a stream to every scheduler**, so it must be given all their addresses. The
others say "standby". Whichever leads invites it, and it sends a heartbeat every 0.5 s. Each renews
a 5 s lease, which the scheduler counts from the heartbeat's arrival and the sidecar from its
departure. The sidecar reports lost contact 0.5 s early, and ignores an answer that old, so nothing
that a former leader sent late can undo a newer table.

**A table changes in two steps.** It is stored and sent to be prepared; once every member has
acknowledged it, it is activated. A member that takes over 3 s is no longer renewed, and is left
out when its lease has lapsed. One that comes back gets a lease only once a table that has it again
is active. So two members that hold leases never drive the same shard.

**A new leader** changes no table until its members have reported in or a whole lease has passed,
and 2 s more if it has only just started or reached etcd. On an etcd that is new or was wiped it
publishes nothing for 7 s, and then starts from the tables that the sidecars report. It waits in
the same way for an app whose members were all cut off together.

| After | Takes about |
|---|---|
| a sidecar is killed | 5 s until its shards have new owners |
| the leader is killed | 2 to 3 s until another leads; no shard moves and no contact is lost |
| both at once | 8 s |

**Replicas share one state store.** A sidecar with another store waits: it is refused once a member
shows that it is alive, and admitted if all their leases lapse.
"""

from perdure_scheduler.placement.service import PlacementService

__all__ = ["PlacementService"]
