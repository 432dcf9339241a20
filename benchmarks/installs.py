"""The Go driver and the peers' virtualenv, kept beside the servers that the tests install."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.server_install import cache_directory, locked

HERE = Path(__file__).parent
DEADLINE = 900


def go_driver():
    if not shutil.which("go"):
        raise RuntimeError("This row needs Go 1.26 or later. Put `go` on the PATH.")
    program = cache_directory() / "benchmark-go-driver"
    command = ["go", "build", "-buildvcs=false", "-o", program, "."]
    subprocess.run(command, cwd=HERE / "go", check=True, timeout=DEADLINE)
    return program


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
