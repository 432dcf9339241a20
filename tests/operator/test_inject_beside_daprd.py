"""Injection into a pod that Dapr's injector changes too, and the annotations under perdure.io/."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_cli.connect.kubectl import _sidecar_in
from perdure_operator import annotations
from perdure_operator.inject.patch import inject
from perdure_operator.inject.values import Refusal
from tests.operator.test_inject import ANCHORS, SETTINGS, admitted, parsed  # noqa: F401
from tests.support import dapr_injector
from tests.support.pods import EVERYTHING, container_named, pod_with, variables_of

NATIVE = {"enable-native-sidecar": "true"}


def annotated(daprs=None, own=None, **spec):
    pod = pod_with(daprs, **spec)
    own = {"enabled": "true"} | (own or {})
    pod["metadata"]["annotations"] |= {f"perdure.io/{name}": text for name, text in own.items()}
    return pod


def both(daprs=None, own=None, **spec):
    return admitted(dapr_injector.inject(annotated(daprs, own, **spec)))


def flags_of_daprd(pod):
    arguments = container_named("daprd", pod)["args"]
    assert len(flags := [each for each in arguments if each.startswith("--")]) == len(set(flags))
    return dict(pairwise(arguments))


def ports_of(name, pod):
    return {port["name"]: port["containerPort"] for port in container_named(name, pod)["ports"]}


def test_perdure_takes_the_usual_ports_and_relays_to_daprds_hidden_ones(parsed):  # noqa: F811
    pod = both({"grpc-port": "4001", "sidecar-listen-addresses": "0.0.0.0"})

    options, flags = parsed(container_named("perdure", pod)), flags_of_daprd(pod)
    assert (options.http.port, options.grpc.port, options.grpc.hosts) == (3500, 4001, ("0.0.0.0",))
    assert variables_of(container_named("app", pod))["DAPR_GRPC_PORT"] == "4001"
    assert (flags["--dapr-http-port"], flags["--dapr-grpc-port"]) == ("3510", "50011")
    assert flags["--dapr-listen-addresses"] == "127.0.0.1"
    assert flags["--dapr-internal-grpc-port"] == "50002"
    assert (options.daprd.http, options.daprd.grpc) == ("127.0.0.1:3510", "127.0.0.1:50011")
    assert ports_of("daprd", pod) == {
        "daprd-http": 3510,
        "daprd-grpc": 50011,
        "dapr-internal": 50002,
        "dapr-metrics": 9090,
    }
    assert ports_of("perdure", pod) == {
        "dapr-http": 3500,
        "dapr-grpc": 4001,
        "perdure-peers": 50012,
        "perdure-public": 3511,
        "perdure-metrics": 9095,
    }
    assert (options.cluster.port, options.public.port, options.metrics.port) == (50012, 3511, 9095)


def test_the_probes_ask_perdure_alone_and_the_command_line_finds_it():
    pod = both()
    pod["metadata"]["name"] = "orders-0"
    perdure = container_named("perdure", pod)
    assert perdure["startupProbe"]["httpGet"]["port"] == 3511
    assert perdure["readinessProbe"]["httpGet"]["port"] == 3511
    assert perdure["livenessProbe"]["tcpSocket"]["port"] == 3511
    assert _sidecar_in(pod)[1:3] == ("orders", 3500)


@pytest.mark.parametrize(
    ("daprs", "own", "block"),
    [
        ({}, {}, "5s"),
        ({"block-shutdown-duration": "3s", "graceful-shutdown-seconds": "9"}, {}, "12s"),
        ({}, {"graceful-shutdown-seconds": "20"}, "20s"),
        ({"graceful-shutdown-seconds": "0"}, {}, "30s"),
    ],
)
def test_an_ordinary_daprd_serves_for_as_long_as_perdure_may_take_to_stop(daprs, own, block):
    pod = both(daprs, own)
    assert [each["name"] for each in pod["spec"]["containers"]] == ["app", "daprd", "perdure"]
    assert flags_of_daprd(pod)["--dapr-block-shutdown-duration"] == block


def test_a_native_daprd_starts_before_perdure_and_so_stops_after_it():
    pod = both(NATIVE)
    order = [(each["name"], each["restartPolicy"]) for each in pod["spec"]["initContainers"]]
    assert order == [("daprd", "Always"), ("perdure", "Always")]
    assert "--dapr-block-shutdown-duration" not in flags_of_daprd(pod)


def test_each_annotation_applies_to_the_containers_that_it_suits(parsed):  # noqa: F811
    daprs = EVERYTHING | {"sidecar-image": "daprio/daprd:1.18.0", "enable-profiling": "true"}
    pod = dapr_injector.inject(annotated(daprs))
    http, public = inject(pod, SETTINGS, ANCHORS).warnings
    assert http.startswith("dapr.io/http-port is ignored beside daprd")
    assert "use perdure.io/public-port" in public

    perdure = container_named("perdure", admitted(pod))
    options = parsed(perdure)
    assert (perdure["image"], perdure["resources"]) == ("perdure:1", {})
    assert perdure["readinessProbe"]["periodSeconds"] == 1
    assert (options.pod.configuration, options.max_body_size) == ("limits", 16 << 20)
    assert variables_of(perdure)["PASSWORD"] == {"secretKeyRef": {"name": "db", "key": "password"}}
    assert "/mnt/out" in [mount["mountPath"] for mount in perdure["volumeMounts"]]

    own = {"config": "flows", "sidecar-image": "perdure:2", "sidecar-cpu-limit": "2", "env": "A=1"}
    pod = both(daprs, own | {"daprd-grpc-port": "7001", "metrics-port": "7002"})
    perdure = container_named("perdure", pod)
    assert (perdure["image"], perdure["resources"]) == ("perdure:2", {"limits": {"cpu": "2"}})
    assert parsed(perdure).pod.configuration == annotations.configuration_of(pod) == "flows"
    assert "HOSTS" not in variables_of(perdure)
    assert ports_of("daprd", pod)["daprd-grpc"] == 7001
    assert ports_of("perdure", pod)["perdure-metrics"] == 7002


def test_perdure_has_daprds_token_however_daprd_got_it():
    pod = both({"api-token-secret": "api"})
    tokens = [variables_of(container_named(n, pod))["DAPR_API_TOKEN"] for n in ("daprd", "perdure")]
    assert tokens == [{"secretKeyRef": {"name": "api", "key": "token"}}] * 2

    pod = dapr_injector.inject(annotated({"env": "DAPR_API_TOKEN=a"}, {"env": "B=1"}))
    container_named("daprd", pod)["env"].append({"name": "DAPR_API_TOKEN", "value": "a"})
    assert variables_of(container_named("perdure", admitted(pod)))["DAPR_API_TOKEN"] == "a"


@pytest.mark.parametrize(
    ("daprs", "own", "message"),
    [
        ({}, {"enabled": "ture"}, "perdure.io/enabled: .*true or false"),
        ({}, {"import-from-dapr": "soon"}, "perdure.io/import-from-dapr: .*true or false"),
        ({"metrics-port": "9095"}, {}, "perdure.io/metrics-port: .* used by daprd"),
        ({"app-port": "3510"}, {}, "perdure.io/daprd-http-port: .* used by the app"),
        ({}, {"public-port": "3501"}, "perdure.io/public-port: .* used by daprd"),
        ({}, {"daprd-grpc-port": "50001"}, "perdure.io/daprd-grpc-port: .* dapr.io/grpc-port"),
        ({}, {"sidecar-image": "daprio/daprd"}, "perdure.io/sidecar-image: .*Dapr's image"),
        ({"log-level": "loud"}, {}, "^dapr.io/log-level"),
        ({"unix-domain-socket-path": "/tmp"}, {}, "^dapr.io/unix-domain-socket-path"),
    ],
)
def test_a_refusal_names_the_annotation_to_change(daprs, own, message):
    with pytest.raises(Refusal, match=message):
        both(daprs, own)


def test_a_container_that_has_perdures_name_is_refused():
    with pytest.raises(Refusal, match="needs the container name perdure"):
        both(containers=[{"name": "perdure"}])


def test_an_own_annotation_that_does_nothing_gets_a_warning():
    pod = dapr_injector.inject(annotated(own={"grpc-port": "1", "import-from-darp": "true"}))
    port, misspelt = inject(pod, SETTINGS, ANCHORS).warnings
    assert "'perdure.io/grpc-port' is ignored" in port
    assert "misspelling of perdure.io/import-from-dapr" in misspelt


def test_without_daprs_annotation_perdure_runs_alone_and_with_its_own_off_not_at_all():
    pod = admitted(dapr_injector.inject(annotated({"enabled": ""})))
    assert pod["spec"] == admitted(pod_with())["spec"]
    assert annotations.is_enabled(pod)
    assert not annotations.is_beside_daprd(pod)

    daprs = dapr_injector.inject(annotated(own={"enabled": "false"}))
    assert admitted(daprs) == daprs
    assert not annotations.is_enabled(daprs)


@pytest.mark.parametrize(("daprs", "name"), [({}, "perdure"), ({"enabled": ""}, "daprd")])
def test_no_probe_ends_an_import(parsed, daprs, name):  # noqa: F811
    sidecar = container_named(name, both(daprs, {"import-from-dapr": "true"}))
    probe = sidecar["startupProbe"]  # The liveness probe begins only after this one has passed.
    assert probe["failureThreshold"] * probe["periodSeconds"] > 365 * 86400
    assert parsed(sidecar).pod.import_from_dapr
    assert not parsed(container_named(name, both(daprs))).pod.import_from_dapr


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    daprs=st.lists(st.sampled_from(sorted(EVERYTHING.items()))).map(dict),
    own=st.sampled_from([{}, {"import-from-dapr": "true"}, {"daprd-http-port": "7000"}]),
    init=st.sampled_from([[], [{"name": "a"}], [{"name": "a", "restartPolicy": "Always"}]]),
)
def test_the_order_and_the_number_of_calls_make_no_difference(daprs, own, init):
    pod = annotated(daprs, own, initContainers=init)
    dapr_first = admitted(dapr_injector.inject(pod))
    assert admitted(dapr_injector.inject(admitted(pod))) == dapr_first
    assert dapr_injector.inject(dapr_first) == dapr_first
    assert inject(dapr_first, SETTINGS, ANCHORS).patch == []
    numbers = [*ports_of("daprd", dapr_first).values(), *ports_of("perdure", dapr_first).values()]
    assert len(set(numbers)) == len(numbers)
