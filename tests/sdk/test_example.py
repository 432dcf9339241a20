import subprocess
import sys
from pathlib import Path

from tests.support.sidecar import clean_environment
from tests.support.waiting import TIMEOUT_SECONDS

EXAMPLE = Path(__file__).parents[2] / "examples" / "orders"
STORY = [
    "Placing order-",
    "Reserved a laptop",
    "awaiting approval",
    "Payment attempt 1 timed out",
    "Payment attempt 2 timed out",
    "Charged $1580 on attempt 3",
    "Packed",
    "On its way to",
    'is COMPLETED: "paid $1580, shipped as parcel-',
]


def test_the_demo_tells_its_story_and_can_be_run_again(tmp_path):
    command = [sys.executable, "-m", "perdure_cli", "run", "--app-id", "orders"]
    command += ["--config", EXAMPLE / "config.yaml", "--", sys.executable, EXAMPLE / "app.py"]
    for _ in range(2):
        run = subprocess.run(
            command,
            cwd=tmp_path,
            env=clean_environment(),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert run.returncode == 0, run.stderr
        assert "Traceback" not in run.stderr
        assert [run.stdout.count(line) for line in STORY] == [1] * len(STORY), run.stdout
        assert sorted(STORY, key=run.stdout.index) == STORY
