"""Real Chromium, driven by Playwright, and the real `perdure dashboard` for it to look at."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.server_install import cache_directory, locked
from tests.support.sidecar import clean_environment
from tests.support.waiting import TIMEOUT_SECONDS

# Left to itself, Chromium calls its maker's servers.
_QUIET = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
)
_THRIFTY = ("--in-process-gpu", "--disable-software-rasterizer", "--disable-smooth-scrolling")


def chromium():
    """Its path. As root on Debian, a missing one is installed."""
    if not shutil.which("chromium") and os.geteuid() == 0 and shutil.which("apt-get"):
        cache_directory().mkdir(parents=True, exist_ok=True)
        with locked(cache_directory() / "apt.lock"):
            apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=120"]
            env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
            subprocess.run([*apt, "update"], env=env, check=True, timeout=300)
            install = ["install", "-y", "--no-install-recommends", "chromium", "fonts-dejavu-core"]
            subprocess.run([*apt, *install], env=env, check=True, timeout=600)
    if path := shutil.which("chromium"):
        return path
    raise RuntimeError(
        "The dashboard's tests need `chromium` on PATH. Install it (on Debian: "
        "sudo apt-get install chromium), or link that name to your Chrome."
    )


@contextmanager
def browser():
    """While this lasts, Playwright holds the thread's event loop, so no async test can run."""
    path = chromium()
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=_QUIET + _THRIFTY) as launched,
    ):
        yield launched


@contextmanager
def dashboard(sidecar, *flags):
    """Yields its URL, with no slash at the end."""
    command = [sys.executable, "-m", "perdure_cli", "dashboard", "--port=0", *flags]
    with subprocess.Popen(
        [*command, f"--address=127.0.0.1:{sidecar.http_port}"],
        env=clean_environment() | sidecar.env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            line = process.stdout.readline()
            assert line.startswith("The dashboard is at "), line
            yield line.split()[-1].rstrip("/")
        finally:
            process.terminate()
            assert process.wait(TIMEOUT_SECONDS) == 0
