import pytest

from tests.support.sidecar import Sidecar

SAFETY_NETS = (
    "janitor_period",
    "sweep_interval",
    "start_backstop",
    "turn_redelivery",
    "fold_wait_timeout",
    "reaper_idle_ttl",
    "wait_recheck",
)


@pytest.fixture(params=[False, True], ids=["default", "fast"])
def sidecar(request, tmp_path):
    """Every period is an hour, so a recovery that waits for one fails its test."""
    periods = dict.fromkeys(SAFETY_NETS, "1h")
    with Sidecar(tmp_path / "sidecar", fast_path=request.param, periods=periods) as sidecar:
        yield sidecar
