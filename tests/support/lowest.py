"""Makes a virtual environment with Perdure and the lowest version of each of its dependencies.

`python -m tests.support.lowest DIRECTORY` also installs the tools of the tests.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

ROOT = Path(__file__).parents[2]
PROJECT = ROOT / "pyproject.toml"


def declared():
    """Each dependency's lower bound, or None if it has none."""
    lines = tomllib.loads(PROJECT.read_text())["project"]["dependencies"]
    return {
        canonicalize_name(each.name): next(
            (Version(bound.version) for bound in each.specifier if bound.operator in (">=", "==")),
            None,
        )
        for each in map(Requirement, lines)
        if not each.marker or each.marker.evaluate()
    }


def installed(python):
    return _versions(_uv("pip", "freeze", "--python", python))


def install(directory, *, for_tests=False):
    """Returns its Python. Other packages keep their versions in constraints.txt where they can."""
    python, pins, direct = directory / "bin" / "python", directory / "pins.txt", declared()
    _uv("venv", "--clear", "--python", sys.executable, directory)
    wheels = ("--python", python, "--only-binary", ":all:")
    compile_pins = ("pip", "compile", *wheels, "--no-header", "--no-annotate", "-o", pins, PROJECT)
    usual = _versions((ROOT / "constraints.txt").read_text())
    others = {name: version for name, version in usual.items() if name not in direct}
    _write(pins, others)  # uv prefers what its output file holds already.
    lowest = _versions(_uv(*compile_pins, "--resolution", "lowest-direct"))
    if for_tests:
        _write(bounds := directory / "bounds.txt", {name: lowest[name] for name in direct})
        _write(pins, others)
        # Each release of the protobuf compiler demands the grpcio that came with it.
        (left_out := directory / "left-out.txt").write_text("grpcio-tools\n")
        _uv(*compile_pins, "--extra", "dev", "--constraints", bounds, "--excludes", left_out)
    _uv("pip", "sync", *wheels, pins)
    _uv("pip", "install", "--python", python, "--no-deps", "--editable", ROOT)
    return python


def _versions(text):
    pins = (line.split("==") for line in text.splitlines() if "==" in line)
    return {canonicalize_name(name): Version(version) for name, version in pins}


def _write(path, versions):
    path.write_text("".join(f"{name}=={version}\n" for name, version in versions.items()))


def _uv(*arguments):
    done = subprocess.run([find_uv_bin(), *arguments], capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise RuntimeError(f"uv {arguments[0]} {arguments[1]} failed:\n{done.stderr}")
    return done.stdout


if __name__ == "__main__":
    install(Path(sys.argv[1]).absolute(), for_tests=True)
