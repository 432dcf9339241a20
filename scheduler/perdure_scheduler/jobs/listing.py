"""Reads one app's jobs from etcd, which alone holds those of every partition."""

from contextlib import suppress

from perdure.jobs import Job, JobKey
from perdure.transport import Identity
from perdure_scheduler.jobs import layout
from perdure_scheduler.jobs.partitions import PARTITION_COUNT
from perdure_scheduler.kv.protocol import KeyValue, prefix_end


async def list_jobs(
    kv: KeyValue, app: Identity, instance_id: str | None, after: JobKey | None, limit: int
) -> list[Job]:
    """In the order of their stored keys."""
    if instance_id is None:
        prefixes = [layout.app_prefix(app, partition) for partition in range(PARTITION_COUNT)]
    else:
        prefixes = [layout.instance_prefix(app, instance_id)]
    position = layout.job_key(app, after) if after else b""
    jobs: list[Job] = []
    for prefix in prefixes:
        more = position < prefix_end(prefix)
        while more and len(jobs) < limit:
            page = await kv.range(prefix, after=position, limit=limit - len(jobs))
            more = page.more
            for entry in page.entries:
                position = entry.key
                with suppress(ValueError):  # An unreadable job never fires, and its owner logs it.
                    jobs.append(layout.decode_job(layout.parse_job_key(entry.key)[1], entry.value))
    return jobs
