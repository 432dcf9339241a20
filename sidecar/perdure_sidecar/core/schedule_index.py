"""The row that lists the names of an app's schedules, since no store lists hidden rows.

A name is added before its schedule is created, so no schedule is ever missing from it. Readers skip
the names that have no schedule. Such a name is removed only when room is needed, and only once no
request to create it can still arrive.
"""

from perdure.instants import Instant, after
from perdure.wire import schedules_pb2 as sc
from perdure.wire import state_pb2 as st
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.errors import TooLarge, WorkflowError
from perdure_sidecar.core.receipts import RECEIPT_LIFETIME

MAX_SCHEDULES = 1000


def apply(draft: Draft, change: sc.IndexChange) -> None:
    if draft.damage:
        raise damaged(draft.header)
    names = draft.header.schedule_names
    stale = [name for name, added_at in change.remove.items() if names.get(name) == added_at]
    if change.add not in names and len(names) - len(stale) >= MAX_SCHEDULES:
        raise TooLarge(
            f"The app has {MAX_SCHEDULES} schedules, which is the limit. Delete some. A deleted "
            "one counts until five minutes after its creation."
        )
    for name in stale:
        del names[name]
    names[change.add] = max(draft.now, names.get(change.add, 0) + 1)


def settled(header: st.Header, now: Instant) -> dict[str, Instant]:
    """The names that may be removed if they have no schedule, and when each was last added."""
    names = sorted(header.schedule_names.items())
    return {name: added_at for name, added_at in names if after(added_at, RECEIPT_LIFETIME) < now}


def damaged(header: st.Header) -> WorkflowError:
    if header.tampering:
        return WorkflowError(
            f"The stored list of schedules is refused, because {header.tampering}. "
            f"{header.stall.remedy}"
        )
    return WorkflowError(
        "The stored list of schedules is damaged, though the schedules still run. Restore the "
        "state store from a backup. Or delete the row whose ID begins with 'schedule:*', and "
        "overwrite each schedule to list it again."
    )
