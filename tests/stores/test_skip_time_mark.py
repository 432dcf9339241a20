"""The mark of `--skip-time`, in every kind of store."""

import pytest

from perdure.clock import SystemClock
from perdure_sidecar.core.retention import MAX_SKIPPED
from perdure_sidecar.runtime.skipping.clock import clock_for
from perdure_sidecar.stores.protocol import Query, StoreUnusable


@pytest.mark.parametrize("component", ["sqlite", "postgres", "redis"], indirect=True)
async def test_it_keeps_the_skipped_time_and_is_no_instance(connect):
    real, store = SystemClock(), await connect()
    clock = await clock_for(store, real, skip_time=True)
    await clock.save(MAX_SKIPPED)

    assert (await clock_for(store, real, skip_time=True)).skipped == MAX_SKIPPED
    assert not await store.find(Query(), None, 1)
    assert not await store.counts()
    with pytest.raises(StoreUnusable, match="made for tests"):
        await clock_for(store, real, skip_time=False)
    assert await clock_for(await connect(app_id="another"), real, skip_time=False) is real
