"""A real Prometheus finds injected pods on a real API server, with the example's configuration."""

from pathlib import Path

import pytest
import yaml

from tests.operator.test_inject import admitted
from tests.support import dapr_injector
from tests.support.chart import IMAGE, render
from tests.support.pods import pod_with
from tests.support.prometheus import Prometheus
from tests.support.servers import HOST, free_port
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("kubernetes")

EXAMPLE = Path(__file__).parents[2] / "examples" / "prometheus" / "scrape.yaml"


def pods_for(port):
    """Each has its metrics on this port, and daprd has its own on another."""
    own = {"metrics-port": str(port)}
    beside = pod_with({"metrics-port": str(free_port())})
    beside["metadata"]["annotations"] |= {
        "perdure.io/enabled": "true",
        "perdure.io/metrics-port": str(port),
    }
    pods = {
        "native": admitted(pod_with(own)),
        "regular": admitted(pod_with(own | {"enable-native-sidecar": "false"})),
        "beside-daprd": admitted(dapr_injector.inject(beside)),
        "without-metrics": admitted(pod_with(own | {"enable-metrics": "false"})),
        "finished": admitted(pod_with(own)),
    }
    chart = render(IMAGE)
    for name in ("Deployment/perdure-operator", "StatefulSet/perdure-scheduler"):
        template = chart[name]["spec"]["template"]
        [container] = template["spec"]["containers"]
        ports = [each | {"containerPort": port} for each in container["ports"]]
        spec = {"containers": [{"name": "main", "image": "perdure:1", "ports": ports}]}
        pods[name.split("/")[1]] = {"metadata": template["metadata"], "spec": spec}
    return pods


def test_the_example_scrapes_every_running_process_once(api_server, tmp_path):
    namespace, jobs = api_server.namespace(), yaml.safe_load(EXAMPLE.read_text())["scrape_configs"]
    for job in jobs:
        where = {
            "kubeconfig_file": str(api_server.kubeconfig),
            "namespaces": {"names": [namespace]},
        }
        job["kubernetes_sd_configs"][0] |= where

    with Sidecar(tmp_path) as sidecar:
        for name, pod in pods_for(sidecar.metrics_port).items():
            path = f"/api/v1/namespaces/{namespace}/pods"
            api_server.create(path, pod | {"metadata": pod["metadata"] | {"name": name}})
            status = {"podIP": HOST, "phase": "Succeeded" if name == "finished" else "Running"}
            assert (
                api_server.request("PATCH", f"{path}/{name}/status", {"status": status})[0] == 200
            )

        with Prometheus(tmp_path / "prometheus", jobs=jobs) as prometheus:

            def all_are_scraped():
                assert sorted((labels["pod"], up) for labels, up in prometheus.query("up")) == [
                    ("beside-daprd", 0),  # No daprd runs here.
                    ("beside-daprd", 1),
                    ("native", 1),
                    ("perdure-operator", 1),
                    ("perdure-scheduler", 1),
                    ("regular", 1),
                ]
                return True

            eventually(all_are_scraped)
            [(labels, _)] = prometheus.query(
                'dapr_runtime_workflow_state_commit_count{pod="native"}'
            )
            assert (labels["namespace"], labels["app_id"]) == ("default", "orders")
