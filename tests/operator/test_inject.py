"""Injection as a function from a pod to a patch."""

import re
from dataclasses import replace

import jsonpatch
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from perdure.transport.addresses import in_both_families
from perdure_cli.main import app
from perdure_operator.inject.patch import inject
from perdure_operator.inject.values import Refusal
from perdure_operator.settings import OperatorSettings
from tests.support.pods import EVERYTHING, container_named, pod_with, variables_of

SETTINGS = OperatorSettings(sidecar_image="perdure:1", scheduler_host_address="a:50006,b:50006")
ANCHORS = "-----BEGIN CERTIFICATE-----\n"


def admitted(pod, operator=SETTINGS, anchors=ANCHORS):
    return jsonpatch.apply_patch(pod, inject(pod, operator, anchors).patch)


def sidecar_for(annotations=None, **spec):
    return container_named("daprd", admitted(pod_with(annotations, **spec)))


def warnings_for(annotations=None, **spec):
    return inject(pod_with(annotations, **spec), SETTINGS, ANCHORS).warnings


def expanded(text):
    """What the kubelet makes of an argument or a variable, if every name is defined."""
    return re.sub(r"\$\$|\$\([^)]*\)", lambda m: "$" if m[0] == "$$" else "<expanded>", text)


@pytest.fixture
def parsed(monkeypatch):
    """The options that the real command makes of a container's arguments."""
    served = []
    monkeypatch.setattr("perdure_cli.sidecar._serve", lambda options, *_: served.append(options))
    monkeypatch.setattr("perdure.logs.configure", lambda *_, **__: None)
    monkeypatch.setattr("perdure_sidecar.stopping.watch_for_stop", lambda _: None)

    def parse(container):
        result = CliRunner().invoke(app, [expanded(argument) for argument in container["args"]])
        assert result.exit_code == 0, result.output
        return served.pop()

    return parse


@pytest.mark.parametrize("pod", [{}, {"metadata": {}}, pod_with({"enabled": "false", "env": "?"})])
def test_other_pods_are_left_alone(pod):
    assert inject(pod, SETTINGS, ANCHORS) == ([], [])


def test_the_sidecar_starts_after_init_containers_and_holds_back_the_app():
    pod = admitted(pod_with(initContainers=[{"name": "migrate"}]))
    migrate, sidecar = pod["spec"]["initContainers"]
    assert migrate == {"name": "migrate"}
    assert (sidecar["name"], sidecar["restartPolicy"]) == ("daprd", "Always")
    assert sidecar["startupProbe"]["httpGet"] == {"path": "/v1.0/healthz", "port": 3501}
    assert variables_of(container_named("app", pod)) == {
        "DAPR_HTTP_PORT": "3500",
        "DAPR_GRPC_PORT": "50001",
        "APP_PROTOCOL": "http",
    }
    assert pod["metadata"]["labels"]["dapr.io/app-id"] == "orders"
    assert warnings_for() == []


@pytest.mark.parametrize(
    ("default", "annotation", "field"),
    [(False, "", "containers"), (True, "false", "containers"), (False, "true", "initContainers")],
)
def test_the_annotation_overrides_the_kind_of_sidecar(default, annotation, field):
    pod = pod_with({"enable-native-sidecar": annotation})
    sidecar = admitted(pod, replace(SETTINGS, native_sidecar=default))["spec"][field][-1]
    assert sidecar["name"] == "daprd"
    assert ("restartPolicy" in sidecar) == (field == "initContainers")


def test_the_real_command_reads_the_default_arguments(parsed):
    options = parsed(sidecar_for())
    assert options.app_id == "orders"
    assert options.pod.operator == "perdure-operator.perdure-system.svc:6500"
    assert options.cluster.schedulers == ("a:50006", "b:50006")
    assert (options.grpc.port, options.grpc.hosts, options.http.port) == (50001, (), 3500)
    assert (options.public.port, options.public.hosts) == (3501, (in_both_families("0.0.0.0"),))
    assert (options.metrics.port, options.cluster.port) == (9090, 50002)
    assert (options.max_body_size, options.shutdown_grace) == (4 << 20, 5)
    mounts = [mount["mountPath"] for mount in sidecar_for()["volumeMounts"]]
    assert mounts == [str(options.pod.token_file.parent), str(options.pod.tls.cert.parent)]


def test_the_real_command_reads_every_annotation(parsed):
    options = parsed(sidecar_for(EVERYTHING))
    assert options.pod.configuration == "limits"
    ports = options.http, options.grpc, options.cluster, options.public, options.metrics
    assert [each.port for each in ports] == [4000, 4001, 4002, 4003, 4004]
    assert options.grpc.hosts == ("::1", "127.0.0.1")
    assert (options.max_body_size, options.shutdown_grace, options.shutdown_block) == (
        16 << 20,
        9,
        3,
    )
    options = parsed(sidecar_for({"enable-metrics": "no", "http-max-request-size": "8"}))
    assert (options.metrics, options.max_body_size) == (None, 8 << 20)


@pytest.mark.parametrize(
    ("annotations", "of_pod", "requests"),
    [
        ({}, None, {"cpu": "100m", "memory": "128Mi"}),
        ({"sidecar-cpu-request": "0"}, None, {"cpu": "0", "memory": "128Mi"}),
        ({"sidecar-memory-request": "1Gi"}, None, {"cpu": "100m", "memory": "1Gi"}),
        ({"sidecar-cpu-limit": "0.05"}, None, {"cpu": "0.05", "memory": "128Mi"}),
        ({"sidecar-memory-limit": "128M"}, None, {"cpu": "100m", "memory": "128M"}),
        ({"sidecar-memory-limit": "1Gi"}, None, {"cpu": "100m", "memory": "128Mi"}),
        ({}, {"limits": {"memory": "100Mi"}}, {"cpu": "100m"}),
        ({}, {"requests": {"cpu": "50m"}}, {"memory": "128Mi"}),
    ],
)
def test_default_requests_give_way_to_what_the_pod_says(annotations, of_pod, requests):
    operator = replace(SETTINGS, sidecar_requests={"cpu": "100m", "memory": "128Mi"})
    pod = admitted(pod_with(annotations, resources=of_pod), operator)
    assert container_named("daprd", pod)["resources"]["requests"] == requests
    assert sidecar_for()["resources"] == {}


def test_annotations_shape_the_container():
    sidecar = sidecar_for(EVERYTHING)
    assert warnings_for(EVERYTHING) == []
    assert sidecar["image"] == "localhost:5000/perdure:2"
    assert {"--log-level=debug", "--log-as-json=true"} <= set(sidecar["args"])
    assert sidecar["resources"] == {
        "requests": {"cpu": "250m", "memory": "128Mi"},
        "limits": {"cpu": "1", "memory": "1Gi"},
    }
    assert sidecar["volumeMounts"][2:] == [
        {"name": "data", "mountPath": "/mnt/in", "readOnly": True},
        {"name": "data", "mountPath": "/mnt/out", "readOnly": False},
    ]
    assert sidecar["readinessProbe"]["periodSeconds"] == 7
    assert sidecar["livenessProbe"]["initialDelaySeconds"] == 0
    assert sidecar["livenessProbe"]["terminationGracePeriodSeconds"] == 10
    assert sidecar["livenessProbe"]["tcpSocket"] == {"port": 4003}
    variables = variables_of(sidecar)
    assert (variables["HOSTS"], variables["QUERY"]) == ("a,b", "x=1")
    assert variables["DAPR_API_TOKEN"] == {"secretKeyRef": {"name": "api", "key": "token"}}
    assert variables["PASSWORD"] == {"secretKeyRef": {"name": "db", "key": "password"}}
    assert variables["KEY"] == {"secretKeyRef": {"name": "key", "key": "key"}}
    assert variables["DAPR_ENV_KEYS"] == "HOSTS QUERY PASSWORD KEY"


def test_an_app_keeps_its_own_variables_and_gets_no_token():
    own = {"name": "app", "env": [{"name": "DAPR_HTTP_PORT", "value": "1"}]}
    pod = admitted(pod_with(EVERYTHING, containers=[own]))
    assert variables_of(container_named("app", pod)) == {
        "DAPR_HTTP_PORT": "1",
        "DAPR_GRPC_PORT": "4001",
        "APP_PROTOCOL": "grpc",
    }


@pytest.mark.parametrize("value", ["$(DAPR_API_TOKEN)", "$$(A)", "pa$$word$", "--insecure"])
def test_a_value_reaches_the_sidecar_as_written(value):
    assert expanded(variables_of(sidecar_for({"env": f"A={value}"}))["A"]) == value


def test_only_a_fixed_name_stands_in_for_the_app_id():
    pod = pod_with({"app-id": ""})
    with pytest.raises(Refusal, match=r"app-id: it is missing.*no fixed name"):
        admitted(pod)
    pod["metadata"]["name"] = "solo"
    assert "--app-id=solo" in container_named("daprd", admitted(pod))["args"]
    pod["metadata"]["name"] = "solo.v2"
    with pytest.raises(Refusal, match=r"app-id: it is missing.*'solo.v2' is not an app ID"):
        admitted(pod)


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("app-id", "Orders", "lower-case"),
        ("app-id", "--insecure", "no '-' at either end"),
        ("app-id", "a" * 59, "up to 58"),
        ("config", "$(HOME)", "not the name"),
        ("grpc-port", "0", "from 1 to 65535"),
        ("grpc-port", "4000", "also used by dapr.io/http-port"),
        ("metrics-port", "8080", "also used by the container 'app'"),
        ("log-level", "loud", "debug, info"),
        ("log-as-json", "maybe", "true or false"),
        ("max-body-size", "4MB", "as in 4Mi"),
        ("block-shutdown-duration", "30", "no unit"),
        ("sidecar-cpu-limit", "1 core", "like 250m"),
        ("sidecar-cpu-request", "1001m", "more than dapr.io/sidecar-cpu-limit"),
        ("sidecar-memory-limit", "512m", "512Mi"),
        ("sidecar-memory-request", "-1Mi", "negative"),
        ("sidecar-image", "daprio/daprd:1.16.0", "Dapr's image"),
        ("sidecar-image", "two words", "NAME:TAG"),
        ("sidecar-listen-addresses", "127.0.0.1:80", "not an IP address"),
        ("sidecar-readiness-probe-threshold", "0", "from 1"),
        ("sidecar-seccomp-profile-type", "Localhost", "needs a profile"),
        ("volume-mounts", "other:/mnt", "no volume 'other'"),
        ("volume-mounts", "data", "VOLUME:/PATH"),
        ("volume-mounts-rw", "data:/mnt/in/", "overlaps"),
        ("volume-mounts-rw", "data://var/run/x/../perdure", "overlaps"),
        ("volume-mounts-rw", "data:/", "overlaps"),
        ("env", "hunter2", "entry 1 is not NAME=value"),
        ("env", "NAMESPACE=hunter2", "already set"),
        ("env", "DAPR_API_TOKEN=hunter2", "already set"),
        ("env", "A=1," * 300, "at most 256"),
        ("env-from-secret", "A=db:", "secret:key"),
        ("api-token-secret", "Not A Name", "not the name"),
        ("unix-domain-socket-path", "/tmp", "api-token-secret"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_annotation_is_refused_with_a_remedy(name, value, advice):
    with pytest.raises(Refusal) as refused:
        sidecar_for(EVERYTHING | {name: value})
    assert str(refused.value).startswith(f"dapr.io/{name}: ")
    assert advice in str(refused.value)
    assert "hunter2" not in str(refused.value)


def test_only_ports_that_would_be_bound_together_clash():
    with pytest.raises(Refusal, match=r"metrics-port: .* 9090 is also used by the app"):
        sidecar_for({"app-port": "9090"})
    sidecar = sidecar_for(
        {"app-port": "9090", "enable-metrics": "false"},
        initContainers=[{"name": "ended", "ports": [{"containerPort": 3500}]}],
        containers=[{"name": "app", "ports": [{"containerPort": 3501, "protocol": "UDP"}]}],
    )
    assert [port["containerPort"] for port in sidecar["ports"]] == [3500, 50001, 50002, 3501]


def test_names_that_the_sidecar_needs_are_refused():
    with pytest.raises(Refusal, match="daprd that is not Perdure's"):
        sidecar_for(containers=[{"name": "app"}, {"name": "daprd", "image": "daprio/daprd"}])
    with pytest.raises(Refusal, match="volume name perdure-run"):
        sidecar_for(volumes=[{"name": "perdure-run"}])


def test_what_does_not_apply_is_ignored_with_a_warning():
    unused = {"scheduler-host-address": "", "app-max-concurrency": "3", "api-token-secrets": "a"}
    misspelt, concurrency, schedulers = warnings_for(unused)
    assert "misspelling of dapr.io/api-token-secret" in misspelt
    assert "never calls the app" in concurrency
    assert "dapr.io/scheduler-host-address" in schedulers
    assert sidecar_for(unused) == sidecar_for()
    assert len(warnings_for({f"x{number}": "" for number in range(1000)})) == 21


def test_a_pod_that_would_break_its_sidecar_gets_a_warning():
    [warning] = warnings_for({"block-shutdown-duration": "26s"})
    assert "31 s to stop" in warning
    [warning] = warnings_for(hostNetwork=True)
    assert "ClusterFirstWithHostNet" in warning


def test_the_sidecar_follows_the_pod_unless_that_means_root():
    assert sidecar_for(securityContext={"runAsUser": 0})["securityContext"]["runAsUser"] == 65532
    of_pod = {"runAsUser": 1000, "seccompProfile": {"type": "Localhost", "localhostProfile": "p"}}
    assert not of_pod.keys() & sidecar_for(securityContext=of_pod)["securityContext"].keys()


def test_a_second_pass_serves_new_containers_and_renews_the_anchors():
    pod = admitted(pod_with())
    pod["spec"]["containers"].insert(0, {"name": "proxy"})
    pod = admitted(pod, anchors="newer")
    assert variables_of(container_named("proxy", pod))["DAPR_GRPC_PORT"] == "50001"
    assert variables_of(container_named("daprd", pod))["PERDURE_TRUST_ANCHORS"] == "newer"


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    good=st.lists(st.sampled_from(sorted(EVERYTHING.items()))).map(dict),
    odd=st.dictionaries(
        st.sampled_from(sorted(EVERYTHING)), st.text() | st.text("a1-$(),:=/.m"), max_size=1
    ),
    native=st.booleans(),
    init=st.sampled_from([None, [{"name": "a"}], [{"name": "a", "restartPolicy": "Always"}]]),
)
def test_a_pod_is_refused_by_name_or_gets_exactly_one_sidecar(good, odd, native, init):
    operator = replace(SETTINGS, native_sidecar=native)
    try:
        pod = admitted(pod_with(good | odd, initContainers=init), operator)
    except Refusal as refusal:
        reason = str(refusal)
    else:
        assert inject(pod, operator, ANCHORS).patch == []
        sidecar = container_named("daprd", pod)
        assert all(re.match("--[a-z-]+=", flag) for flag in sidecar["args"][1:])
        texts = [*sidecar["args"], *(each.get("value", "") for each in sidecar["env"])]
        assert not any("<expanded>" in expanded(text) for text in texts)
        return
    assert any(f"dapr.io/{name}" in reason for name in odd)
    assert reason.isprintable()
