"""Installs the pinned servers from conda-forge, once for each machine and user."""

import asyncio
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

VERSIONS = Path(__file__).with_name("server-versions.txt")


def cache_directory():
    if chosen := os.environ.get("PERDURE_TEST_CACHE"):
        return Path(chosen)
    if os.geteuid() == 0:
        # PostgreSQL will run as another user, who cannot see into root's home.
        return Path("/var/cache/perdure-tests")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "perdure-tests"


@contextmanager
def locked(path):
    with open(path, "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


@cache
def program(package, name):
    """The path of a program in one of the pinned packages."""
    [spec] = [line for line in VERSIONS.read_text().splitlines() if line.startswith(f"{package} ")]
    root = cache_directory()
    prefix = root / f"{package}-{hashlib.sha256(spec.encode()).hexdigest()[:12]}"
    complete = prefix / ".complete"
    if not complete.exists():
        root.mkdir(parents=True, exist_ok=True)
        with locked(root / "lock"):
            if not complete.exists():
                root.chmod(0o755)
                shutil.rmtree(prefix, ignore_errors=True)
                # In a process of its own, since the caller may be inside an event loop.
                command = [sys.executable, __file__, spec, prefix, root / "packages"]
                subprocess.run(command, check=True, timeout=900, umask=0o022)
                complete.touch()
    return prefix / "bin" / name


@cache
def pgbouncer():
    """Its path and environment. conda-forge has none, so Debian's package is unpacked in the cache.

    Installing that package would also start it as a service.
    """
    if installed := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin"):
        return installed, {}
    if not shutil.which("apt-get"):
        raise RuntimeError("These tests need `pgbouncer` on PATH. Install it.")
    prefix = cache_directory() / "pgbouncer"
    prefix.mkdir(parents=True, exist_ok=True)
    with locked(cache_directory() / "apt.lock"):
        if not (prefix / ".complete").exists():
            run = partial(subprocess.run, check=True, cwd=prefix, timeout=300, umask=0o022)
            if os.geteuid() == 0:
                run(["apt-get", "-qq", "update"])
            needs = run(["apt-cache", "depends", "pgbouncer"], stdout=subprocess.PIPE, text=True)
            libraries = re.findall(r"Depends: (lib(?:c-?ares|event)\S+)", needs.stdout)
            run(["apt-get", "-qq", "download", "pgbouncer", *libraries])
            for package in prefix.glob("*.deb"):
                run(["dpkg-deb", "--extract", package, prefix])
            (prefix / ".complete").touch()
    libraries = ":".join(map(str, prefix.glob("usr/lib/*-linux-*")))
    return prefix / "usr/sbin/pgbouncer", {"LD_LIBRARY_PATH": libraries}


async def _install(spec, prefix, packages):
    import rattler

    platform = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=platform)
    await rattler.install(records, prefix, cache_dir=Path(packages), show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(*sys.argv[1:]))
    os._exit(0)  # rattler's threads can abort an interpreter that is shutting down.
