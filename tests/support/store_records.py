"""Short ways to make the records that stores take."""

from perdure_sidecar.core.records import Section, Status, Summary, Write

EVERYTHING = tuple(Section)


def summary(instance_id="order", version=1, **fields):
    usual = Summary(
        instance_id, "e1", version, "wf", Status.RUNNING, None, None, 0, 0, False, None, b""
    )
    return usual._replace(**fields)


def create(instance_id="order", put=(), **fields):
    return Write(instance_id, None, summary(instance_id, **fields), put=tuple(put))


def following(write, clear=(), remove=(), put=(), **fields):
    """The next version of what `write` stored."""
    row = write.summary._replace(version=write.summary.version + 1, **fields)
    return Write(write.instance_id, write.summary.fence, row, clear, tuple(remove), tuple(put))


def deleting(write):
    return Write(write.instance_id, write.summary.fence, None)
