"""The NetworkPolicies, read by Kubernetes's rules, against the connections that the pods make.

The ports come from the pods' own arguments. No network plugin enforces anything here.
"""

import re
from itertools import product
from typing import NamedTuple

from tests.operator.test_inject import admitted
from tests.support import dapr_injector
from tests.support.chart import CHART, IMAGE, NAMESPACE, container_of, flags_of, render
from tests.support.pods import container_named, pod_with

PRODUCTION = f"--values={CHART / 'values-production.yaml'}"
WORKLOADS = {
    "operator": "Deployment/perdure-operator",
    "scheduler": "StatefulSet/perdure-scheduler",
    "etcd": "StatefulSet/perdure-etcd",
}
NAME = "kubernetes.io/metadata.name"
RESTRICTED = {
    "namespaceSelector": {"matchLabels": {NAME: "shop"}},
    "networkPolicy": {"metricsFrom": [{"namespaceSelector": {"matchLabels": {NAME: "metrics"}}}]},
}


class Party(NamedTuple):
    namespace: str | None
    """None for what is not a pod."""
    labels: dict


def selects(selector, labels):
    assert {each["operator"] for each in selector.get("matchExpressions", ())} <= {"Exists"}
    present = all(each["key"] in labels for each in selector.get("matchExpressions", ()))
    return present and selector.get("matchLabels", {}).items() <= labels.items()


def is_peer(peer, party):
    if party.namespace is None:
        return False
    own = {"matchLabels": {NAME: NAMESPACE}}
    in_namespace = selects(peer.get("namespaceSelector", own), {NAME: party.namespace})
    return in_namespace and selects(peer.get("podSelector", {}), party.labels)


def allows(objects, source, target, port, protocol="TCP"):
    def lets(party, direction, side, other):
        policies = [
            each["spec"]
            for each in objects.values()
            if each["kind"] == "NetworkPolicy"
            and direction.title() in each["spec"]["policyTypes"]
            and party.namespace == each["metadata"]["namespace"]
            and selects(each["spec"]["podSelector"], party.labels)
        ]
        return not policies or any(
            (protocol, port) in [(p.get("protocol", "TCP"), p["port"]) for p in rule["ports"]]
            and (not rule.get(side) or any(is_peer(peer, other) for peer in rule[side]))
            for policy in policies
            for rule in policy.get(direction, ())
        )

    return lets(source, "egress", "to", target) and lets(target, "ingress", "from", source)


def parties_in(objects):
    beside = pod_with()
    beside["metadata"]["annotations"]["perdure.io/enabled"] = "true"
    sidecar = admitted(pod_with())["metadata"]["labels"]
    return {
        **{
            name: Party(NAMESPACE, objects[key]["spec"]["template"]["metadata"]["labels"])
            for name, key in WORKLOADS.items()
            if key in objects
        },
        "sidecar": Party("shop", sidecar),
        "beside daprd": Party("shop", admitted(dapr_injector.inject(beside))["metadata"]["labels"]),
        "other pod": Party("shop", {"app": "web"}),
        "unserved sidecar": Party("elsewhere", sidecar),
        "prometheus": Party("metrics", {}),
        "outside": Party(None, {}),
    }


def port_in(address):
    [port] = set(re.findall(r":(\d+)", address))
    return int(port)


def ports_of(workload):
    return {port["name"]: port["containerPort"] for port in container_of(workload)["ports"]}


def connections_in(objects):
    operator, scheduler, etcd = (objects[key] for key in WORKLOADS.values())
    behind = {
        port["port"]: ports_of(operator)[port["targetPort"]]
        for port in objects["Service/perdure-operator"]["spec"]["ports"]
    }
    arguments = container_named("daprd", admitted(pod_with()))["args"]
    delivery = behind[port_in(next(each for each in arguments if "control-plane" in each))]
    jobs = port_in(flags_of(operator)["--scheduler-host-address"])
    return {
        *product(["sidecar", "beside daprd"], ["operator"], [delivery]),
        *product(["sidecar", "beside daprd"], ["scheduler"], [jobs]),
        ("scheduler", "etcd", port_in(flags_of(scheduler)["--etcd-endpoints"])),
        ("etcd", "etcd", port_in(flags_of(etcd)["--initial-cluster"])),
        ("operator", "scheduler", ports_of(scheduler)["grpc"]),
        ("operator", "etcd", ports_of(etcd)["client"]),
        *(
            ("prometheus", name, ports_of(objects[key])["metrics"])
            for name, key in WORKLOADS.items()
        ),
    }, {
        behind[hook["clientConfig"]["service"]["port"]]
        for each in objects.values()
        for hook in each.get("webhooks", ())
    }


def test_the_policies_allow_the_control_planes_connections_and_no_others():
    objects = render(IMAGE, PRODUCTION, values=RESTRICTED)
    parties, (needed, [webhook]) = parties_in(objects), connections_in(objects)
    opened = {
        (source, target, port)
        for source in parties
        for target, key in WORKLOADS.items()
        for port in ports_of(objects[key]).values()
        if allows(objects, parties[source], parties[target], port)
    }
    # The API server may call from anywhere.
    anyone = {(name, "operator", webhook) for name in parties.keys() - {"scheduler", "etcd"}}
    assert opened == needed | anyone

    dns = Party("kube-system", {"k8s-app": "kube-dns"})
    for name, protocol in product(WORKLOADS, ("UDP", "TCP")):
        assert allows(objects, parties[name], dns, 53, protocol)
    reach_out = [
        name for name in WORKLOADS if allows(objects, parties[name], parties["outside"], 443)
    ]
    assert reach_out == ["operator"]


def test_by_default_they_serve_every_namespace_and_an_outside_etcd_is_reached():
    objects = render(IMAGE, PRODUCTION, values={"etcd": {"external": {"endpoints": ["a:2400"]}}})
    parties = parties_in(objects)
    assert allows(objects, parties["scheduler"], parties["outside"], 2400)
    assert allows(objects, parties["unserved sidecar"], parties["scheduler"], 50006)
    assert allows(objects, parties["outside"], parties["scheduler"], 9090)
    assert not allows(objects, parties["other pod"], parties["scheduler"], 50006)
