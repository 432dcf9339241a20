"""The routes that read, pause and advance the clock of a sidecar that skips time."""

from typing import Annotated

from pydantic import PlainValidator

from perdure.instants import SECOND
from perdure.units import parse_duration
from perdure_sidecar.api.errors import ApiError
from perdure_sidecar.api.management import requests
from perdure_sidecar.api.management.views import Json, time_of
from perdure_sidecar.runtime.engine import Engine
from perdure_sidecar.runtime.skipping.skipper import TimeSkipper


def _seconds(text: object) -> float:
    if (seconds := parse_duration(str(text))) < 0:
        raise ValueError("the clock never runs backwards. Give a duration such as 72h")
    return seconds


class Advance(requests.Body):
    """The body of the `advance-clock` route. A duration of zero only waits for work to end."""

    by: Annotated[float, PlainValidator(_seconds)]


async def read(engine: Engine, _: object = None) -> Json:
    skipper = _skipper(engine)
    return {
        "now": time_of(skipper.clock.now()),
        "skippedSeconds": skipper.clock.skipped / SECOND,
        "paused": skipper.paused,
    }


async def advance(engine: Engine, asked: Advance) -> Json:
    await _skipper(engine).advance(asked.by)
    return await read(engine)


async def pause(engine: Engine, _: object) -> Json:
    _skipper(engine).paused = True
    return await read(engine)


async def resume(engine: Engine, _: object) -> Json:
    _skipper(engine).paused = False
    return await read(engine)


def _skipper(engine: Engine) -> TimeSkipper:
    if (skipper := engine.skipper()) is None:
        message = "This sidecar keeps real time. For a test, start one with --skip-time."
        raise ApiError(409, "ERR_REAL_TIME", message)
    return skipper
