"""Makes a row of a `MemoryStore` unreadable, as a bad disk or a newer release would."""

from perdure.wire import state_pb2 as st
from perdure_sidecar.core import tampering
from perdure_sidecar.core.instance import FORMAT
from perdure_sidecar.stores import rows

UNREADABLE = {
    "header": {"header": b"\xff\xff\xff"},
    "newer format": {"header": st.Header(format=FORMAT + 1).SerializeToString()},
    "status": {"status": 99},
    "name": {"name": b"\xff"},
    "version": {"version": "x"},
}


def make_unreadable(store, instance_id, damage):
    """`damage` is a key of `UNREADABLE`. Returns a function that repairs the row.

    The version stays as it is, so a sidecar notices only when it next reads the row. The repair
    does nothing if the row has been written since, other than to mark it as tampered with.
    """
    intact = store._summaries[instance_id]
    damaged = store._summaries[instance_id] = rows.summary(intact._replace(**UNREADABLE[damage]))

    def repair():
        if store._summaries.get(instance_id) is damaged:
            store._summaries[instance_id] = intact
        elif store._summaries.get(instance_id) == tampering.marked(damaged):
            store._summaries[instance_id] = tampering.marked(intact)

    return repair
