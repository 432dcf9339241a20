"""Signing as a user meets it: real sidecars, the stock SDK and the commands."""

import sqlite3
import sys
from contextlib import closing

import pytest

from perdure.transport import Identity
from tests.compatibility.trees import program_of, released_tree
from tests.offload.lab import app, collected, component, ended, offloading, restart
from tests.offload.workflows import digest, text
from tests.support.certificates import Authority
from tests.support.cluster import state_store
from tests.support.operating import Commands
from tests.support.run import Run
from tests.support.sidecar import PERDURE, Sidecar

GATE = "WorkflowHistorySigning"
SIZE = 2048
FIRST = text(SIZE, "input")


def certificate_flags(authority):
    files = authority.issue(Identity("default", "orders"))
    return ["--tls-cert", files.cert, "--tls-key", files.key, "--tls-ca", files.ca]


def test_it_is_turned_on_with_offload_and_encryption_and_outlives_its_ca(tmp_path):
    key = {"primaryEncryptionKey": "ab" * 32}
    settings = offloading(
        component("blobs", "state.sqlite", connectionString="blobs.db", **key),
        state_store("state.sqlite", connectionString="state.db", **key),
        threshold="1Ki",
    )
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    with Sidecar(tmp_path, fast_path=True, **settings) as sidecar:
        cli = Commands(sidecar)
        with app(sidecar) as client:
            for name in "kept", "edited", "asleep":
                client.start("collect", FIRST, instance_id=name)
                collected(client, name)
        assert "does not sign" in cli("verify", "kept", status=1).output
        assert "does not sign" in cli("sign", "--all", status=1).output

        sidecar.features.append(GATE)
        sidecar.workflow["allowUnsignedState"] = True
        sidecar.flags = certificate_flags(old)
        with app(sidecar.restart()) as client:
            assert "signing protects nothing while" in sidecar.logs
            produced = collected(client, "kept", [SIZE, "one"])
            assert "asleep: It has no signature." in cli("verify", "--all", status=1).stdout
            assert cli("sign", "--all", "--dry-run").stdout.startswith("asleep\nedited\nWould")
            assert cli("sign", "--all").stdout == "Signed 2 rows. Signed already: 1.\n"
            assert "3 valid" in cli("verify", "--filter-name", "collect").stdout

        sidecar.kill()
        with closing(sqlite3.connect(tmp_path / "state.db")) as database, database:
            database.execute(
                "UPDATE perdure_entries SET data = zeroblob(9) WHERE section = 0 AND instance = "
                "(SELECT instance FROM perdure_instances WHERE instance_id = 'edited')"
            )
        del sidecar.workflow["allowUnsignedState"]
        sidecar.flags = [*certificate_flags(new), "--retired-ca", old.ca]
        sidecar.fast_path = False
        with app(sidecar.start()) as client:
            assert "its history is not" in cli("verify", "kept", "edited", status=1).stdout
            client.stall("edited", "DAPR_WORKFLOW_HISTORY_TAMPERED")
            listed = cli("list", "--filter-stall-reason", "HISTORY_TAMPERED", "-o", "ids")
            assert listed.stdout == "edited\n"
            assert "does not match its signature" in cli("explain", "edited").stdout
            assert "not signed again" in cli("sign", "edited", status=1).output
            assert sidecar.metric("signature_failure_count", cause="mismatch") > 0
            cli("terminate", "edited")
            assert client.finished("edited").runtime_status.name == "TERMINATED"
            cli("purge", "edited")
            assert ended(client, "kept") == [digest(FIRST), *produced]
            assert ended(client, "asleep") == [digest(FIRST)]
            assert sidecar.metric("payload_offload_total", direction="get", result="success")


@pytest.mark.full_only
def test_the_first_release_runs_a_signed_workflow_which_can_then_be_signed_again(tmp_path):
    flags = certificate_flags(Authority(tmp_path / "ca"))
    with Sidecar(tmp_path, features=[GATE], flags=flags) as sidecar:
        with app(sidecar) as client:
            collected(client, client.start("collect", FIRST, instance_id="w"))
        restart(sidecar, features=[], program=program_of(released_tree()))
        with app(sidecar) as client:
            produced = collected(client, "w", [SIZE, "one"])
        restart(sidecar, features=[GATE], program=PERDURE)
        with app(sidecar) as client:
            stall = client.stall("w", "DAPR_WORKFLOW_HISTORY_TAMPERED")
            assert "last written without a signature" in stall
            Commands(sidecar)("sign", "w")
            assert ended(client, "w") == [digest(FIRST), *produced]


def test_a_sidecar_with_no_certificate_says_what_it_needs(tmp_path):
    with pytest.raises(RuntimeError, match="no certificate to sign with. Give --tls-cert"):  # noqa: RUF043
        Sidecar(tmp_path, features=[GATE]).start()


@pytest.mark.full_only
def test_perdure_run_signs_with_a_certificate_that_it_keeps(tmp_path):
    (tmp_path / "config.yaml").write_text(f"spec: {{features: [{{name: {GATE}, enabled: true}}]}}")
    script = (
        "import os, sys, urllib.request as web\n"
        "base = f'http://127.0.0.1:{os.environ[\"DAPR_HTTP_PORT\"]}/perdure/v1/'\n"
        'body = b\'{"id": "w", "name": "order"}\' if sys.argv[1] == \'start\' else None\n'
        "asked = web.Request(base + sys.argv[1], body, {'Content-Type': 'application/json'})\n"
        "print(web.urlopen(asked).read().decode())"
    )
    for route in "start", "verify?id=w":
        command = (sys.executable, "-c", script, route)
        with Run(tmp_path, "--config", "config.yaml", "--", *command) as run:
            assert run.status() == 0
    assert '"signature": "valid"' in run.output
