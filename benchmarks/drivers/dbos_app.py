"""The load on DBOS, a library with no server. Its argument is the path of an SQLite file."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS

from benchmarks.drivers.closed_loop import CHAIN_LENGTH, FAN_OUT_WIDTH, serve

MAX_USERS = 1000


@DBOS.step()
def add_one(number):
    return number + 1


@DBOS.workflow()
def chain(number):
    for _ in range(CHAIN_LENGTH):
        number = add_one(number)
    return number


@DBOS.step()
async def add_one_async(number):
    return number + 1


@DBOS.workflow()
async def fan_out(number):
    """Concurrent steps, which are cheaper than the other way to fan out, a queue."""
    return sum(await asyncio.gather(*(add_one_async(number) for _ in range(FAN_OUT_WIDTH))))


def main(database):
    config = {"name": "benchmark", "system_database_url": f"sqlite:///{database}"}
    DBOS(config=config | {"log_level": "ERROR", "enable_otlp": False})
    DBOS.launch()
    threads = ThreadPoolExecutor(MAX_USERS)

    async def run(shape, number):
        if shape == "chain":
            return await asyncio.wrap_future(threads.submit(chain, number))
        return await fan_out(number)

    try:
        asyncio.run(serve(run))
    finally:
        DBOS.destroy()


if __name__ == "__main__":
    main(*sys.argv[1:])
