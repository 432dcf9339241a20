"""Open-loop load: it keeps its pace whatever becomes of what was offered before."""

import asyncio
import time


async def paced(per_second, seconds):
    """Yields 0, 1, 2 and so on, each when it is due. After a delay it catches up."""
    began = time.perf_counter()
    for number in range(max(1, round(per_second * seconds))):
        await asyncio.sleep(max(0, began + number / per_second - time.perf_counter()))
        yield number
