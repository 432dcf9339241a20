import json
import uuid

import pytest

from perdure.manifests.schema.component import ComponentInfo

FROM_VAULT = "auth: {secretStore: vault}\n"


def vault(files, secrets, *items):
    path = files.write("secrets.json", json.dumps(secrets).encode("utf-8-sig"))
    item = f'{{name: secretsFile, value: "{path}"}}'
    files.component("secretstores.local.file", item, *items, name="vault")


def test_the_store_is_resolved(files):
    files.environ = {"HOST": "db", "POD_NAME": "pod-1"}
    files.store(
        "{name: Host, envRef: HOST}",
        '{name: tableName, value: "{appID} {namespace} {podName} {other}"}',
        '{name: id, value: "{uuid}"}',
        "{name: password, value: }",
        kind="state.postgres",
    )
    app = files.load()
    metadata = dict(app.state_store.metadata)
    assert uuid.UUID(metadata.pop("id")).version == 4
    assert metadata == {
        "host": "db",
        "tablename": "orders shop.orders pod-1 {other}",
        "password": "",
        "actorstatestore": "true",
    }
    assert app.components == [ComponentInfo("store", "state.postgresql", "v1")]
    assert app.state_store.source.file == files.resources / "store.yaml"
    assert "pod-1" not in repr(app)


@pytest.mark.parametrize("text", ["0123", "1e3", "1.10", "no", "2024-01-02", "1:30", "pa$word"])
def test_values_keep_their_written_text(files, text):
    store = files.store(f"name: password\n    value: {text}").load().state_store
    assert store.metadata["password"] == text


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ((), '{name: "db:password"}'),
        (("{name: nestedSeparator, value: .}",), "{name: db.password, key: db.password}"),
        (("{name: multiValued, value: true}",), "{name: db, key: password}"),
    ],
)
def test_secrets_from_a_file(files, settings, reference):
    vault(files, {"db": {"password": "s3cret {appID}"}}, *settings)
    app = files.store(f"{{name: password, secretKeyRef: {reference}}}", top=FROM_VAULT).load()
    assert app.state_store.metadata["password"] == "s3cret {appID}"
    assert [component.name for component in app.components] == ["store", "vault"]
    assert app.daprd_only == []


@pytest.mark.parametrize("reference", ['{name: "", key: ""}', "{}", "{name: , key: }"])
def test_an_empty_secret_reference_is_no_reference(files, reference):
    """As a Go program writes every item."""
    item = f'{{name: password, value: plain, envRef: "", secretKeyRef: {reference}}}'
    app = files.store(item, top='auth: {secretStore: ""}').load()
    assert app.state_store.metadata["password"] == "plain"


def test_secrets_from_the_environment(files):
    files.environ = {"MY_PW": "s3cret", "DAPR_API_TOKEN": "token"}
    files.component("secretstores.local.env", "{name: prefix, value: MY_}", name="vault")
    files.store("{name: password, secretKeyRef: {name: PW}}", top=FROM_VAULT)
    assert files.load().state_store.metadata["password"] == "s3cret"

    files.component("secretstores.local.env", name="vault")
    files.store("{name: password, secretKeyRef: {name: DAPR_API_TOKEN}}", top=FROM_VAULT)
    assert "has no secret 'DAPR_API_TOKEN'" in files.refusal()


@pytest.mark.parametrize(
    ("item", "top", "message"),
    [
        ("{name: a, secretKeyRef: {name: nope}}", FROM_VAULT, "has no secret 'nope'"),
        ("{name: a, secretKeyRef: {name: pw}}", "", "Add auth.secretStore"),
        ("{name: a, secretKeyRef: {name: pw}}", "auth: {secretStore: x}", "Name one of vault"),
        ("{name: a, secretRef: {name: pw}}", FROM_VAULT, "Did you mean secretKeyRef?"),
        ("{name: a, envRef: UNSET}", "", "is not set"),
        ("{name: a, envRef: DAPR_API_TOKEN}", "", "is reserved"),
        ('{name: a, value: "{podName}"}', "", "POD_NAME"),
        ("{name: a, value: {appID}}", "", "Put quotes"),
        ("{name: a, value: one,s3cret}", "", "value with commas"),
        ("{name: a, value: *s3cret}", "", "not valid YAML"),
        ("{name: a, value: !s3cret }", "", "Put quotes"),
        ("{name: a, vaule: s3cret}", "", "Did you mean value?"),
        ("{name: primaryEncryptionKey, secretKeyRef: {name: pw}}", FROM_VAULT, "hexadecimal"),
        ("{name: PrimaryEncryptionKey, value: s3cret}", "", "hexadecimal"),
        ('{name: primaryEncryptionKey, value: ""}', "", "hexadecimal"),
        ("{name: primaryEncryptonKey, value: s3cret}", "", "Did you mean primaryEncryptionKey?"),
        (f"{{name: secondaryEncryptionKey, value: {'ab' * 16}}}", "", "nothing would be encrypted"),
    ],
)
def test_a_setting_that_cannot_be_honoured_stops_start_up(files, item, top, message):
    vault(files, {"pw": "s3cret"})
    [line] = files.store(item, top=top).refusal().splitlines()
    assert line.startswith("resources/store.yaml:7: ")
    assert message in line
    assert "s3cret" not in line


def test_dapr_env_keys_limits_env_ref(files):
    files.environ = {"A": "1", "DAPR_ENV_KEYS": "B C"}
    assert "not in DAPR_ENV_KEYS" in files.store("{name: a, envRef: A}").refusal()


def test_secret_stores_that_cannot_be_opened(files):
    files.store("{name: a, secretKeyRef: {name: pw}}", top=FROM_VAULT)
    vault(files, {})
    files.write("secrets.json", '{\n"pw": s3cret}')
    assert files.refusal().startswith("secrets.json:2: this is not a JSON object")
    (files.root / "secrets.json").unlink()
    assert "No such file" in files.refusal()
    files.component("secretstores.hashicorp.vault", name="vault")
    assert "Perdure cannot read" in files.refusal()
    own = "{name: prefix, secretKeyRef: {name: p}}"
    files.component("secretstores.local.env", own, name="vault", top=FROM_VAULT)
    assert "depends on itself" in files.refusal()


@pytest.mark.parametrize(
    ("spec", "allowed"),
    [
        ("secrets: {scopes: [{storeName: vault, defaultAccess: Deny}]}", False),
        ("secrets: {scopes: [{storeName: vault, deniedSecrets: [pw]}]}", False),
        ("secrets: {scopes: [{storeName: vault, allowedSecrets: [other]}]}", False),
        (
            "secrets: {scopes: [{storeName: vault, defaultAccess: deny, allowedSecrets: [pw]}]}",
            True,
        ),
        ("secrets: {scopes: [{storeName: other, defaultAccess: deny}]}", True),
        ("components: {deny: [state.sqlite]}", False),
        ("components: {deny: [state.sqlite/v1]}", False),
        ("components: {deny: [secretstores.local.file]}", False),
        ("components: {deny: [state.sqlite/v2, state.redis]}", True),
    ],
)
def test_the_configuration_restricts_components(files, spec, allowed):
    vault(files, {"pw": "a.db"})
    item = "{name: connectionString, secretKeyRef: {name: pw}}"
    files.config(spec).store(item, kind="state.sqlite3", top=FROM_VAULT)
    if allowed:
        assert files.load().state_store.metadata["connectionstring"] == "a.db"
    else:
        assert "forbids" in files.refusal()


def test_a_required_setting_may_not_resolve_to_nothing(files):
    files.environ = {"DB": ""}
    files.store("{name: connectionString, envRef: DB}", kind="state.sqlite")
    assert "needs connectionString" in files.refusal()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("state.redis", "state.mongodb", "state.sqlite, state.postgresql, state.redis, state.in-"),
        ("state.redis", "state.redis\n  version: v2", "has no version 'v2'"),
        ("redisHost", "redisHots", "Did you mean redisHost"),
        ("actorStateStore", "actorStateStor", "Did you mean actorStateStore?"),
        ('"true"', "ture", "neither true nor false"),
        ('- {name: actorStateStore, value: "true"}', "actorStateStore: true", "in spec.metadata"),
        ('{name: actorStateStore, value: "true"}', "actorStateStore: true", "name is missing"),
        ("kind: Component", "kind: component", "Did you mean Component?"),
        ("kind: Component", "kind: \uff23omponent", "Did you mean Component?"),
        ("kind:", "Kind:", "Did you mean kind?"),
        ("v1alpha1", "v1", "Did you mean dapr.io/v1alpha1?"),
        ("spec:", "sepc:", "Did you mean spec?"),
        ("spec:", "scope: [other]\nspec:", "Did you mean scopes?"),
        ("spec:", "scopes: orders\nspec:", "must be a list"),
        ("spec:", "spec:\n  scopes: [other]", "beside spec"),
        ("  - {name: redisHost", "  - {name: redishost, value: b}\n  - {name: redisHost", "line 7"),
        ('"true"}\n', '"true"}\nkind: Subscription\nspec: {topic: a}', "put --- between"),
    ],
)
def test_a_typo_never_sends_state_to_the_data_directory(files, old, new, message):
    files.store("{name: redisHost, value: a}", kind="state.redis")
    text = (files.resources / "store.yaml").read_text()
    assert message in files.resource(text.replace(old, new), "store").refusal()


def test_scopes_and_namespaces_choose_the_store(files):
    files.store(name="theirs", kind="state.mongodb", top="scopes: [billing]")
    files.store(name="far, namespace: elsewhere")
    app = files.load()
    assert app.state_store is None
    assert ["goes to the data directory" in warning for warning in app.warnings] == [True, True]

    files.store(name="ours, namespace: shop", top="scopes: [billing, orders]")
    assert (files.load().state_store.name, files.load().warnings) == ("ours", [])

    assert "Mark only one" in files.store(name="second").refusal()


def test_an_unmarked_state_store_gets_a_warning(files):
    files.component("state.redis", '{name: actorStateStore, value: "false"}')
    app = files.load()
    assert app.state_store is None
    [warning] = app.warnings
    assert "data directory" in warning
    assert 'name: actorStateStore, value: "true"' in warning


def test_unrelated_resources_never_stop_start_up(files):
    odd = ("{name: a, secretKeyRef: {name: gone}}", "{name: b, value: [1], name: c}", "7")
    files.store(*odd, kind="pubsub.redis", name="pubsub")
    files.component("state.mongodb", *odd, name="actorstatestore")
    files.component("secretstores.local.file", name="broken")
    files.resource("""
        {apiVersion: dapr.io/v1alpha1, kind: Resiliency, metadata: {name: retries}, spec: 3}
        ---
        {apiVersion: kustomize.config.k8s.io/v1alpha1, kind: Component, metadata: {name: patch}}
        ---
        {kind: WorkflowAccessPolicy, metadata: {name: theirs}, scopes: [billing]}
        ---
        [not, a, manifest]
    """)
    app = files.store().load()
    note = str([app.notes, app.daprd_only])
    for name in ("pubsub", "actorstatestore", "broken", "retries", "patch", "theirs"):
        assert f"{name} (" in note
    assert (app.state_store.name, app.warnings) == ("store", [])
