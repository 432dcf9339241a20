"""The GitHub Actions workflows, and those steps of a release that publish nothing."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml

from tests.support.server_install import program

ROOT = Path(__file__).parent.parent
WORKFLOWS = ROOT / ".github/workflows"
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
REGISTRY = "registry.example/shop"


def run(*command, **variables):
    tools = os.pathsep.join(
        str(each.parent) for each in (Path(sys.executable), program("kubernetes-helm", "helm"))
    )
    environ = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"} | variables
    return subprocess.run(command, cwd=ROOT, env=environ, capture_output=True, text=True)


def step(job, name, **variables):
    steps = yaml.safe_load((WORKFLOWS / "release.yaml").read_text())["jobs"][job]["steps"]
    [script] = [each["run"] for each in steps if each.get("id") == name]
    return run("bash", "-ec", script, **variables)


def test_actionlint_finds_nothing():
    shellcheck = f"-shellcheck={program('shellcheck', 'shellcheck')}"
    done = run(program("actionlint", "actionlint"), shellcheck, *sorted(WORKFLOWS.iterdir()))
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("tag", "registry", "refusal"),
    [
        (f"v{VERSION}", REGISTRY, None),
        (f"v{VERSION}0", REGISTRY, "is not the version in pyproject.toml"),
        (f"v{VERSION}", "", "Set the repository variable REGISTRY"),
    ],
)
def test_a_release_needs_the_right_tag_and_a_registry(tag, registry, refusal):
    done = step("check", "check", GITHUB_REF_NAME=tag, REGISTRY=registry)
    assert done.returncode == bool(refusal)
    assert (refusal or "") in done.stdout


def test_the_published_chart_names_the_published_image_and_the_wheel_is_whole(tmp_path):
    done = step("build", "package", REGISTRY=REGISTRY, RUNNER_TEMP=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    chart = tmp_path / f"dist/chart/perdure-{VERSION}.tgz"
    rendered = run("helm", "template", "perdure", chart, "--kube-version=1.34.0")
    assert f"{REGISTRY}/perdure:{VERSION}" in rendered.stdout, rendered.stderr
    with zipfile.ZipFile(tmp_path / f"dist/python/perdure-{VERSION}-py3-none-any.whl") as wheel:
        assert {"perdure_cli/dashboard/static/index.html", "perdure/py.typed"} <= {
            *wheel.namelist()
        }
