"""What stays the same when a workflow continues as new.

Each generation is an execution of its own, and all of them are one workflow. Only reuse of the
instance id makes another.
"""

from perdure.instants import Instant
from perdure.wire import state_pb2 as st
from perdure_sidecar.core.draft import Draft
from perdure_sidecar.core.instance import Instance
from perdure_sidecar.core.records import Summary
from perdure_sidecar.core.restore import read_header


def first_execution_id(state: Instance | Draft) -> str:
    """Tells this workflow from every other that has had its instance id."""
    return state.header.generations.first_execution_id or state.execution_id


def is_named_by(state: Instance | Draft, execution_id: str) -> bool:
    """Whether that is its first or its present execution."""
    return execution_id in (first_execution_id(state), state.execution_id)


def number(header: st.Header) -> int:
    """Which generation this is, counting from 1."""
    return header.generations.earlier + 1


def first_created_at(header: st.Header, created_at: Instant) -> Instant:
    return header.generations.first_created_at or created_at


def first_execution_of_row(row: Summary) -> str:
    return (read_header(row) or st.Header()).generations.first_execution_id or row.execution_id


def is_generation(row: Summary, created_at: Instant) -> bool:
    """Whether the execution that was created then belongs to the workflow in this row."""
    if created_at >= row.created_at:
        return created_at == row.created_at
    return first_created_at(read_header(row) or st.Header(), row.created_at) <= created_at


def following(draft: Draft) -> st.Generations:
    """What the next generation's header says about those before it."""
    return st.Generations(
        first_execution_id=first_execution_id(draft),
        first_created_at=first_created_at(draft.header, draft.created_at),
        earlier=number(draft.header),
        child_apps=draft.header.generations.child_apps,
    )
