"""Jobs on the stream between a sidecar and a scheduler, and the limits that both ends check."""

from collections.abc import Iterable

from perdure.jobs import Job, JobKey
from perdure.wire import jobs_pb2 as wire

METHOD = "jobs.Connect"
LIST_METHOD = "jobs.List"

MAX_LISTED = 2000
MAX_WRITES_PER_REQUEST = 1000
MAX_TEXT_CHARACTERS = 16_384
"""Of an instance id with a job's name, and of an execution id."""
_LONGEST_INTERVAL = 10.0**10


def check_writes(puts: Iterable[Job], deletes: Iterable[JobKey]) -> None:
    """Raises `ValueError` for what a scheduler would not store."""
    for job in puts:
        _check_key(job.key)
        if len(job.execution_id) > MAX_TEXT_CHARACTERS:
            raise ValueError(f"An execution id is over {MAX_TEXT_CHARACTERS} characters long.")
        if not -(2**63) <= job.due_at < 2**63:
            raise ValueError("A job's due time is out of range.")
        if job.period is not None and not 0.001 <= job.period < _LONGEST_INTERVAL:
            raise ValueError(f"A job cannot repeat every {job.period} seconds.")
        if job.retry_interval is not None and not 0 <= job.retry_interval < _LONGEST_INTERVAL:
            raise ValueError(f"A job cannot be retried after {job.retry_interval} seconds.")
    for key in deletes:
        _check_key(key)


def _check_key(key: JobKey) -> None:
    if len(key.instance_id) + len(key.name) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"A job's instance id and name exceed {MAX_TEXT_CHARACTERS} characters.")


def fill(message: wire.Job, job: Job) -> None:
    message.instance_id, message.name = job.key
    fill_schedule(message, job)


def fill_schedule(message: wire.Job, job: Job) -> None:
    """Everything but the key."""
    message.execution_id = job.execution_id
    message.due_at = job.due_at
    if job.period is not None:
        message.period = job.period
    if job.retry_interval is not None:
        message.retry_interval = job.retry_interval


def job_from(message: wire.Job, key: JobKey | None = None) -> Job:
    return Job(
        key or JobKey(message.instance_id, message.name),
        message.execution_id,
        message.due_at,
        message.period if message.HasField("period") else None,
        message.retry_interval if message.HasField("retry_interval") else None,
    )
