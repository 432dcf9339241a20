"""The Helm chart, rendered by the real helm."""

import json
import tempfile
from functools import cache
from pathlib import Path

import yaml

from tests.support.kubernetes import helm_path, run_client

CHART = Path(__file__).parents[2] / "charts" / "perdure"
NAMESPACE = "perdure-system"
IMAGE = "--set=image.repository=localhost:5000/perdure"


def render(*flags, values=None, chart=CHART):
    """The objects, by `Kind/name`."""
    documents = yaml.load_all(_template(chart, flags, json.dumps(values or {})), yaml.CSafeLoader)
    return {f"{d['kind']}/{d['metadata']['name']}": d for d in documents if d}


@cache
def _template(chart, flags, values):
    command = [helm_path(), "template", "perdure", chart, "-n", NAMESPACE, "-f", "-", *flags]
    with tempfile.TemporaryDirectory() as directory:
        return run_client(command, Path(directory) / "no-cluster", values).stdout


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def container_of(workload):
    [container] = pod_of(workload)["containers"]
    return container


def flags_of(workload):
    """A flag with no value has the value ""."""
    arguments = container_of(workload)["args"]
    return dict(argument.partition("=")[::2] for argument in arguments if argument[0] == "-")
