"""The Go driver and the peers' virtualenv, kept beside the servers that the tests install."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.server_install import cache_directory, locked, program

HERE = Path(__file__).parent
DEADLINE = 900


def go_driver():
    if not shutil.which("go"):
        raise RuntimeError("This row needs Go 1.26 or later. Put `go` on the PATH.")
    driver = cache_directory() / "benchmark-go-driver"
    command = ["go", "build", "-buildvcs=false", "-trimpath", "-o", driver, "."]
    subprocess.run(command, cwd=HERE / "go", check=True, timeout=DEADLINE)
    return driver


def everything_for_comparisons():
    """For a run that is about to lose the network."""
    go_driver()
    for package in ("etcd", "postgresql", "redis-server"):
        program(package, package)


def peers_python():
    versions, root = HERE / "peer-versions.txt", cache_directory()
    digest = hashlib.sha256(versions.read_bytes() + sys.version.encode()).hexdigest()[:12]
    home = root / f"benchmark-peers-{digest}"
    python, complete = home / "bin" / "python", home / ".complete"
    root.mkdir(parents=True, exist_ok=True)
    with locked(root / "benchmark-lock"):
        if not complete.exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", home], check=True)
            pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            subprocess.run([*pip, "-r", versions], check=True, timeout=DEADLINE)
            complete.touch()
    return python
