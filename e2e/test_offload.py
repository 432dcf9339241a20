"""A result five times the message limit, through an applied Configuration."""

import json
import secrets

from e2e import manifests
from e2e.cluster import Namespace, eventually

SIZE = 20 << 20
GATE = {"name": "WorkflowPayloadOffload", "enabled": True}


def stored(app_id):
    """The bytes that PostgreSQL holds for `app_id`, and how many entries are not encrypted."""
    query = f"""
        select coalesce(sum(length(data)), 0),
            count(*) filter (where substring(data for 1) <> decode('ff', 'hex'))
        from perdure_entries join perdure_instances using (instance) join perdure_apps using (app)
        where namespace = 'offload' and app_id = '{app_id}'
    """
    row = Namespace("default").kubectl("exec", "postgres-0", "--", "psql", "-tA", "-c", query)
    return tuple(map(int, row.strip().split("|")))


def test_a_20_mib_result_is_offloaded_encrypted_replayed_by_another_pod_and_purged():
    clinic = Namespace("offload").create()

    def accepted():
        conditions = clinic.get("configuration/scans").get("status", {}).get("conditions", [])
        return next((each for each in conditions if each["type"] == "Accepted"), {})

    def start(pod):
        clinic.apply(manifests.pod(pod, app_id="scans", config="scans"))
        clinic.wait_for_pods(pod, 1)

    def ask(pod, command):
        output = clinic.kubectl("exec", pod, "--", "python", "scans.py", command, "scan-1")
        return json.loads(output.splitlines()[-1])

    offload = {"component": "scans-store"}
    clinic.apply(manifests.configuration("scans", features=[GATE], payloadOffload=offload))
    refusal = eventually(accepted)
    assert refusal["status"] == "False"
    assert "no Component 'scans-store'" in refusal["message"]

    secret, store = manifests.state_store("scans")
    secret["stringData"]["key"] = secrets.token_hex(32)
    key = {"name": "primaryEncryptionKey", "secretKeyRef": {"name": "scans", "key": "key"}}
    store["spec"]["metadata"].append(key)
    clinic.apply(secret, store, manifests.programs())
    eventually(lambda: accepted()["status"] == "True")

    start("first")
    digest = ask("first", "begin")
    (payloads, plain_payloads), (state, plain_state) = stored("scans.payloads"), stored("scans")
    assert payloads >= SIZE
    assert 0 < state < 64 << 10
    assert plain_payloads == plain_state == 0

    clinic.kubectl("delete", "pod/first")
    start("second")
    assert ask("second", "approve") == {"size": SIZE, "digest": digest}

    ask("second", "purge")
    eventually(lambda: stored("scans.payloads") == (0, 0))
    clinic.kubectl("delete", "pod/second", "--wait=false")
