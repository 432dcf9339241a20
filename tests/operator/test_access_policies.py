"""A WorkflowAccessPolicy's way from the real API server to a pod's sidecar, and its status."""

import json
from contextlib import ExitStack
from functools import reduce
from types import SimpleNamespace

import grpc
import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from perdure import delivery
from perdure.transport import Identity
from perdure.wire import operator_pb2 as wire
from perdure_operator.catalog import Catalog
from perdure_operator.delivery.access_policies import policies_for
from perdure_operator.review import policy_problems
from perdure_sidecar.pod.access_policies import DeliveredPolicies
from tests.operator.test_delivery_end_to_end import Operator
from tests.support.access import may, may_call, policy
from tests.support.crds import CRDS, install_crds
from tests.support.delivery import PodSidecar, component, make_pod, token_for
from tests.support.http import call
from tests.support.servers import Redis
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("kubernetes")

DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
CRD = f"{DEFINITIONS}/workflowaccesspolicies.dapr.io"


def definition(*, with_status):
    """Dapr's own has no status."""
    written = yaml.safe_load((CRDS / "workflowaccesspolicies.yaml").read_text())
    [version] = written["spec"]["versions"]
    if not with_status:
        del version["subresources"], version["schema"]["openAPIV3Schema"]["properties"]["status"]
    return written


def put(api_server, path, resource):
    """Creates or replaces it, however often the server or the operator writes its status."""

    def attempt():
        own = f"{path}/{resource['metadata']['name']}"
        status, found = api_server.request("GET", own)
        if status == 404:
            return api_server.request("POST", path, resource)[0] == 201
        return api_server.request("PUT", own, resource | {"metadata": found["metadata"]})[0] == 200

    eventually(attempt)


def follow_as_the_first_release(stack, operator, trust, pod, token):
    key = ec.generate_private_key(ec.SECP256R1()).public_key()
    request = wire.FollowRequest(
        token=token,
        namespace=pod["metadata"]["namespace"],
        app_id="orders",
        public_key=key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo),
    )
    tls = grpc.ssl_channel_credentials(trust.encode())
    channel = stack.enter_context(grpc.secure_channel(operator.address, tls))
    return channel.unary_stream(f"/{delivery.SERVICE}/{delivery.METHOD}")(
        request.SerializeToString()
    )


def test_from_no_crd_through_daprs_to_a_status(api_server, tmp_path):
    install_crds(api_server)
    with ExitStack() as stack:
        stack.callback(put, api_server, DEFINITIONS, definition(with_status=True))
        api_server.request("DELETE", CRD)
        eventually(lambda: api_server.request("GET", CRD)[0] == 404)
        operator = Operator(tmp_path / "operator", api_server)
        namespace = operator.namespace()
        trust = stack.enter_context(operator).secret("perdure-scheduler-tls")["ca.crt"]
        redis = stack.enter_context(Redis(tmp_path / "redis"))
        resources = f"/apis/dapr.io/v1alpha1/namespaces/{namespace}"
        path = f"{resources}/workflowaccesspolicies"
        store = component(namespace, settings={"redisHost": redis.address})
        api_server.create(f"{resources}/components", store)
        token = token_for(api_server, make_pod(api_server, namespace, injected=True))
        where = {"operator": operator.address, "trust": trust, "namespace": namespace}
        sidecar = stack.enter_context(PodSidecar(tmp_path / "pod", token=token, **where))

        def enforced():
            metadata = call(sidecar.http_port, "GET", "/v1.0/metadata").body
            return [each["name"] for each in metadata.get("workflowAccessPolicies", ())]

        def apply(*rules, **rest):
            put(api_server, path, policy(*rules, **rest))

        def status(*reasons):
            def check():
                written = api_server.request("GET", f"{path}/guard")[1]
                found = written.get("status", {})
                assert found.get("observedGeneration") == written["metadata"]["generation"]
                assert [each["reason"] for each in found.get("conditions", ())] == list(reasons)
                return found

            return eventually(check)

        def events():
            found = api_server.request("GET", f"/api/v1/namespaces/{namespace}/events")[1]["items"]
            return {each["reason"] for each in found if each["involvedObject"]["name"] == "guard"}

        assert enforced() == []
        put(api_server, DEFINITIONS, definition(with_status=False))
        apply()
        api_server.create(path, policy(name="theirs", scopes=["billing"]))
        eventually(lambda: enforced() == ["guard"])
        eventually(lambda: events() == {"Accepted", "Enforced"})

        put(api_server, DEFINITIONS, definition(with_status=True))
        apply(may_call("charge"), scopes=["orders", "ordres"])
        found = status("Accepted", "Enforced")
        assert (found["sidecars"]["running"], found["scopesWithoutSidecars"]) == (1, ["ordres"])
        for wrong in (policy(may("start")), policy(scopes=["ord*"])):
            assert api_server.request("POST", path, wrong | {"metadata": {"name": "x"}})[0] == 422

        old = make_pod(api_server, namespace, "orders-old", injected=True)
        stream = follow_as_the_first_release(
            stack, operator, trust, old, token_for(api_server, old)
        )
        assert status("Accepted", "SidecarsTooOld")["sidecars"]["podsToUpgrade"] == ["orders-old"]
        stream.cancel()

        apply(may_call("charge") | {"workflow": []})
        assert "Did you mean workflows?" in status("Refused", "NotAccepted")["problems"][0]
        eventually(lambda: "its last valid version stays" in sidecar.logs)
        operator.kill()
        eventually(lambda: "waiting for the operator" in sidecar.logs)
        assert enforced() == ["guard"]

        operator.start()
        sidecar.restart()
        after_restart = sidecar.logs.rpartition("sidecar is ready")[0]
        assert "other apps' calls wait" in after_restart
        assert "any app may call" not in sidecar.logs
        api_server.request("DELETE", f"{path}/guard")
        eventually(lambda: "any app may call" in sidecar.logs)


def test_an_operator_that_knows_of_no_policies_takes_none_away(caplog):
    policies = DeliveredPolicies()
    resources = {"guard": json.dumps(policy(namespace="shop"))}
    policies.receive(wire.Manifests(problem="bad", access_policies={"resources": resources}))
    policies.receive(wire.Manifests())
    assert list(policies.take().valid) == ["guard"]
    assert "too old to deliver WorkflowAccessPolicies" in caplog.text


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (reduce(lambda inner, _: {"a": inner}, range(2000), {}), "levels deep"),
        ({"rules": [0] * 3000}, "more than 2,500 values"),
        ({"note": "x" * delivery.MAX_POLICY_BYTES}, "larger than 1 MiB"),
    ],
    ids=["deep", "wide", "large"],
)
def test_a_policy_that_is_past_a_limit_reaches_the_sidecar_as_an_invalid_one(spec, cause):
    catalog, policies, written = Catalog(), DeliveredPolicies(), policy(namespace="shop", spec=spec)
    catalog.put_access_policies([written])
    sent = policies_for(SimpleNamespace(identity=Identity("shop", "orders")), catalog)
    policies.receive(wire.Manifests(access_policies=sent))
    assert cause in policies.take().invalid["guard"]
    assert policy_problems(written)
