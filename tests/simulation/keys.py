"""Certificates for simulated sidecars that sign. One authority serves every run in a process."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

from tests.support.certificates import Authority


@cache
def _authority():
    directory = tempfile.mkdtemp(prefix="perdure-simulation-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Authority(Path(directory))


@cache
def certificate_of(identity):
    return _authority().issue(identity)
