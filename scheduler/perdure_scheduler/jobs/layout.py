"""Where jobs, replicas and fences live in etcd, and in what form.

Every part of a key that a user chose is percent-encoded, so none can hold a separator.
"""

from urllib.parse import quote, unquote

from google.protobuf.message import DecodeError

from perdure.job_messages import check_writes, fill_schedule, job_from
from perdure.jobs import Job, JobKey
from perdure.placement import shard_of
from perdure.transport import Identity
from perdure.wire import jobs_pb2 as wire
from perdure_scheduler.jobs.partitions import partition_of

FORMAT_VERSION = 1

WATCHED = b"perdure/scheduler/"
"""One watch covers replicas and jobs, so every replica sees their changes in the same order."""
REPLICAS = WATCHED + b"replicas/"
JOBS = WATCHED + b"jobs/"
FENCES = b"perdure/fences/"

MARK = b"%d" % FORMAT_VERSION
"""The value of a replica's key and of a fence."""


def replica_key(replica_id: str, lease: int) -> bytes:
    return REPLICAS + _path(replica_id, f"{lease:x}")


def fence_key(app: Identity, fence: str) -> bytes:
    return FENCES + _path(app.namespace, app.app_id, fence)


def partition_prefix(partition: int) -> bytes:
    return b"%s%02d/" % (JOBS, partition)


def job_key(app: Identity, key: JobKey) -> bytes:
    partition = partition_of(shard_of(key.instance_id))
    return partition_prefix(partition) + _path(app.namespace, app.app_id, *key)


def app_prefix(app: Identity, partition: int) -> bytes:
    return partition_prefix(partition) + _path(app.namespace, app.app_id, "")


def namespace_prefix(prefix: bytes, namespace: str) -> bytes:
    """`prefix` is a partition's, or `FENCES`."""
    return prefix + _path(namespace, "")


def instance_prefix(app: Identity, instance_id: str) -> bytes:
    return job_key(app, JobKey(instance_id, ""))


def partition_prefix_of(stored_key: bytes) -> bytes:
    return stored_key[: len(JOBS) + 3]


def parse_job_key(stored_key: bytes) -> tuple[Identity, JobKey]:
    """Raises `ValueError`."""
    namespace, app_id, instance_id, name = map(
        unquote, stored_key[len(JOBS) + 3 :].decode().split("/")
    )
    return Identity(namespace, app_id), JobKey(instance_id, name)


def encode_job(job: Job) -> bytes:
    stored = wire.StoredJob(version=FORMAT_VERSION)
    fill_schedule(stored.job, job)
    return stored.SerializeToString()


def decode_job(key: JobKey, value: bytes) -> Job:
    """Raises `ValueError` for a value that is damaged, or that a later release wrote."""
    try:
        stored = wire.StoredJob.FromString(value)
    except DecodeError:
        raise ValueError("The value is not a job.") from None
    if stored.version > FORMAT_VERSION:
        raise ValueError(
            f"The job has format {stored.version}, and this scheduler reads up to format "
            f"{FORMAT_VERSION}. Run the newer release of Perdure that wrote it."
        )
    if not stored.version:
        raise ValueError("The value is not a job.")
    job = job_from(stored.job, key)
    check_writes([job], ())
    return job


def _path(*parts: str) -> bytes:
    return "/".join([quote(part, safe=":") for part in parts]).encode()
