"""Credentials that change under a running sidecar."""

import json
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import yaml
from dapr.ext.workflow import WorkflowRuntime
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.manifests import Location, ResolvedComponent
from perdure_sidecar.stores.credentials import same_but_for_credentials
from perdure_sidecar.stores.opening import open_component
from perdure_sidecar.stores.protocol import StoreUnusable
from tests.support import app
from tests.support.access import may, policy
from tests.support.cluster import state_store
from tests.support.sdk import Client, endpoint
from tests.support.sidecar import Sidecar
from tests.support.waiting import eventually

POSTGRES, AZURE = "state.postgresql", "bindings.azure.blobstorage"


def component(kind, **metadata):
    lowered = {key.lower(): value for key, value in metadata.items()}
    return ResolvedComponent("state", kind, "v1", Location(Path("state.yaml")), lowered)


@pytest.mark.parametrize(
    ("kind", "setting", "before", "after", "same"),
    [
        (POSTGRES, "connectionString", "postgres://a:1@db/x", "postgres://b:2@db/x", True),
        (POSTGRES, "connectionString", "postgres://a:1@db/x", "host=db dbname=x user=b", True),
        (POSTGRES, "connectionString", "postgres://a:1@db/x", "postgres://a:1@copy/x", False),
        (POSTGRES, "connectionString", "postgres://a:1@db/x", "postgres://a:1@db/y", False),
        (POSTGRES, "password", "1", "2", True),
        (POSTGRES, "primaryEncryptionKey", "ab" * 16, "cd" * 16, False),
        ("state.redis", "sentinelPassword", "1", "2", True),
        ("state.redis", "redisDB", "1", "2", False),
        ("state.sqlite", "connectionString", "a.db", "b.db", False),
        ("bindings.aws.s3", "sessionToken", "1", "2", True),
        ("bindings.aws.s3", "bucket", "1", "2", False),
        ("bindings.gcp.bucket", "privateKey", "1", "2", True),
        (AZURE, "connectionString", "AccountName=a;AccountKey=MQ==", "AccountName=a;", True),
        (AZURE, "connectionString", "AccountName=a;AccountKey=1", "AccountName=b", False),
    ],
)
def test_only_credentials_may_differ(kind, setting, before, after, same):
    first, second = (component(kind, **{setting: value}) for value in (before, after))
    assert same_but_for_credentials(first, second) is same


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(min_size=1, max_size=30))
def test_no_password_passes_for_another_setting(password):
    quoted = password.replace("\\", "\\\\").replace("'", "\\'")
    first = component(POSTGRES, connectionString="host=db password=old")
    for host in ("db", "copy"):
        second = component(POSTGRES, connectionString=f"password='{quoted}' host={host}")
        assert same_but_for_credentials(first, second) is (host == "db")


async def test_a_user_whose_schema_holds_other_data_is_refused(postgres, tmp_path):
    database = postgres.new_database()
    user = "with_own_schema"
    postgres.sql(f"CREATE USER {user} PASSWORD 'x'; CREATE SCHEMA AUTHORIZATION {user}", database)
    postgres.sql(f"ALTER USER {user} SET search_path = {user}")
    first = component(POSTGRES, connectionString=database)
    store = await open_component(first, data_dir=tmp_path, namespace="shop", app_id="orders")
    try:
        identity = store.identity
        with pytest.raises(StoreUnusable, match="other data"):
            await store.renew(
                component(POSTGRES, connectionString=database, user=user, password="x")
            )
        assert (store.identity, await store.claims("any")) == (identity, [])
    finally:
        await store.close()


@contextmanager
def orders_flowing(sidecar):
    """Yields the results so far. Any call or workflow that fails meanwhile fails the test."""
    results, stop = [], threading.Event()

    def place(client):
        while not stop.is_set():
            try:
                results.append(client.run("chain", 0))
            except Exception as error:
                results.append(error)
            stop.wait(0.05)

    with ExitStack() as stack:
        worker = WorkflowRuntime(**endpoint(sidecar.grpc_address))
        app.register(worker)
        worker.start()
        stack.callback(worker.shutdown)
        client = stack.enter_context(Client(sidecar.grpc_address))
        thread = threading.Thread(target=place, args=[client])
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        yield client, results
    assert set(results) == {5}


def test_a_password_in_a_file_is_rotated_under_load(postgres, tmp_path):
    database = postgres.new_database()
    postgres.sql("CREATE USER rotating SUPERUSER PASSWORD 'first-secret'")
    secrets = tmp_path / "secrets.json"
    secrets.write_text(json.dumps({"password": "first-secret"}))
    store = state_store(POSTGRES, connectionString=database, user="rotating", consumerID="{uuid}")
    store["spec"]["metadata"].append({"name": "password", "secretKeyRef": {"name": "password"}})
    store["auth"] = {"secretStore": "vault"}
    spec = {
        "type": "secretstores.local.file",
        "metadata": [{"name": "secretsFile", "value": str(secrets)}],
    }
    vault = store | {"metadata": {"name": "vault"}, "spec": spec, "auth": {}}

    def logged(text):
        eventually(lambda: text in sidecar.logs)

    with Sidecar(tmp_path, components=[store, vault]) as sidecar:
        with orders_flowing(sidecar) as (client, results):
            secrets.write_text("{")
            logged("the changed Components are refused")
            # Invalid access policies hold up nothing that follows.
            (tmp_path / "resources/misspelt.yaml").write_text(json.dumps(policy(may("nothing"))))
            (tmp_path / "resources/unfinished.yaml").write_text("kind: WorkflowAccessPolicy\n{")
            # As an editor on Windows saves it, and before the server knows the password.
            secrets.write_bytes(b'\xef\xbb\xbf{"password": "second-secret"}\r\n')
            logged("the new credentials of the Component 'statestore' do not work yet")
            postgres.sql("ALTER USER rotating PASSWORD 'second-secret'")
            logged("took the new credentials")
            before = len(results)
            eventually(lambda: len(results) > before + 1)
            assert "restart to apply" not in sidecar.logs

        postgres.sql(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename='rotating'"
        )
        with orders_flowing(sidecar) as (client, _):
            assert client.run("chain", 0) == 5

        store["spec"]["metadata"].append({"name": "maxConns", "value": "3"})
        (tmp_path / "resources/components.yaml").write_text(yaml.safe_dump_all([store, vault]))
        logged("the Component 'statestore' has changed: restart to apply that. Until then")
        assert sidecar.logs.count("sidecar is ready") == 1
        assert "-secret" not in sidecar.logs
