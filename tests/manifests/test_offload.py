import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.manifests import ManifestError, OffloadSettings, delivered, load_configuration
from perdure.manifests.offline import survey
from tests.support.delivery import component, resource

KEY = f"{{name: primaryEncryptionKey, value: {'ab' * 32}}}"
BUCKET, REDIS = "{name: bucket, value: b}", "{name: redisHost, value: r}"
CRYPTO = ", crypto: {component: vault, keyName: k}"


def offloading(files, more="", top=""):
    """The target is named on line 8."""
    return files.config(f"""
        features: [{{name: WorkflowPayloadOffload, enabled: true}}]
        workflow:
          stateRetentionPolicy: {{anyTerminal: 1h}}
          payloadOffload: {{component: blobs{more}}}
        {top}
    """)


def refusal(files):
    """The sidecar and `perdure validate` both refuse, at the same line."""
    with pytest.raises(ManifestError) as offline:
        survey([*files.configs, files.resources], {})
    [problem], [line] = offline.value.problems, files.refusal().splitlines()
    assert line.startswith(f"{problem.file.relative_to(files.root)}:{problem.line}: ")
    return line


def test_the_defaults(files):
    app = offloading(files).component("bindings.aws.s3", BUCKET, name="blobs").load()
    assert app.configuration.offload == OffloadSettings(
        "blobs", 256 << 10, "dapr-wf-payloads", None, 128 << 20, False, True, 6 * 3600, 24 * 3600
    )
    assert ([info.name for info in app.components], app.warnings, app.notes) == (["blobs"], [], [])
    assert load_configuration(files.configs, {}) == app.configuration


def test_every_setting_and_the_warning_that_nothing_is_ever_purged(files):
    files.config("""
        features: [{name: WorkflowPayloadOffload, enabled: "true"}]
        workflow:
          stateRetentionPolicy: {stalled: 1h}
          payloadOffload:
            component: store
            threshold: 1Ki
            keyPrefix: a/b.c
            maxDispatchSize: 128Mi
            crypto: {component: vault, keyName: k}
            sweeper: {enabled: "false", interval: 1m, gracePeriod: 2m}
    """)
    files.component("crypto.dapr.localstorage", "{name: path, value: keys}", name="vault")
    app = files.store().load()
    assert app.configuration.offload == OffloadSettings(
        "store", 1024, "a/b.c", ("vault", "k"), 128 << 20, True, False, 60, 120
    )
    assert app.blob_stores["store"] is app.state_store
    [warning] = app.warnings
    assert "the target will only grow" in warning


@pytest.mark.parametrize(
    ("kind", "items", "place", "message"),
    [
        (None, [], "config0.yaml:8", "no Component 'blobs'"),
        ("bindings.kafka", [], "config0.yaml:8", "cannot hold payloads"),
        ("state.in-memory", [], "config0.yaml:8", "in memory"),
        ("state.sqlite", ['{name: url, value: "file::memory:"}'], "config0.yaml:8", "in memory"),
        ("bindings.gcp.bucket", ["{name: buckt, value: b}"], "blobs.yaml:7", "Did you mean bucket"),
        ("bindings.aws.s3", [BUCKET, KEY], "blobs.yaml:8", "encrypts only state Components"),
        ("bindings.aws.s3", ['{name: bucket, value: "{uuid}"}'], "blobs.yaml:7", "would not find"),
        ("state.redis", [REDIS], "blobs.yaml:5", "spec.components.deny forbids"),
    ],
)
def test_an_unusable_target(files, kind, items, place, message):
    offloading(files, top="components: {deny: [state.redis]}")
    if kind:
        files.component(kind, *items, name="blobs")
    line = refusal(files)
    assert f"{place}: " in line
    assert message in line


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (None, "no Component 'vault'"),
        ("crypto.azure.keyvault", "Name a Component of the type crypto.dapr.localstorage"),
        ("crypto.dapr.kubernetes.secrets", "Mount the Secret"),
        ("crypto.dapr.localstorage", "needs path"),
    ],
)
def test_an_unusable_source_of_keys(files, kind, message):
    offloading(files, CRYPTO).component("bindings.aws.s3", BUCKET, name="blobs")
    if kind:
        files.component(kind, name="vault")
    assert message in refusal(files)


def test_failing_closed_names_both_components_and_the_three_remedies(files):
    offloading(files).component("bindings.aws.s3", BUCKET, name="blobs")
    line = refusal(files.store(REDIS, KEY, kind="state.redis"))
    for part in ("'store'", "'blobs'", "primaryEncryptionKey", ".crypto", "acknowledgeUnencrypted"):
        assert part in line


def test_a_local_target_beside_a_shared_store_gets_a_warning(files):
    offloading(files).component("bindings.localstorage", "{name: rootPath, value: a}", name="blobs")
    assert files.load().warnings == []
    [warning] = files.store(REDIS, kind="state.redis").load().warnings
    assert "does not see the same files" in warning


def test_a_second_component_with_the_targets_name_is_refused(files):
    offloading(files).component("state.redis", REDIS, KEY, name="blobs")
    plain = (files.resources / "blobs.yaml").read_text().replace(f"  - {KEY}\n", "")
    assert "is also at" in files.resource(plain, "copy").refusal()


def test_earlier_targets_are_kept_with_the_gate_off_and_broken_ones_stop_nothing(files):
    files.environ["OLD"] = "old-bucket"
    files.component("bindings.aws.s3", "{name: bucket, envRef: OLD}", name="old")
    files.component("bindings.aws.s3", "{name: bucket, envRef: UNSET}", name="broken")
    app = files.component("bindings.kafka", name="bus").load()
    assert app.blob_stores.keys() == {"old", "broken"}
    assert app.blob_stores["old"].metadata == {"bucket": "old-bucket"}
    assert "broken.yaml:7: the environment variable 'UNSET' is not set" in app.blob_stores["broken"]
    assert app.warnings == []


KEYS = st.dictionaries(
    st.sampled_from(["primaryEncryptionKey", "PRIMARYENCRYPTIONKEY", "secondaryEncryptionKey"]),
    st.sampled_from(["ab" * 16, ("keys", "good"), ("keys", "good"), ("keys", "blank"), ""]),
    max_size=2,
)
PLACES = {"redisHost": "r", "bucket": "b", "path": "keys"}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    store_keys=st.just({"primaryEncryptionKey": ("keys", "good")}) | KEYS,
    target_keys=st.just({}) | KEYS,
    kind=st.sampled_from(["state.redis", "bindings.aws.s3"]),
    target=st.sampled_from(["blobs", "blobs", "state"]),
    crypto=st.sampled_from([None, None, {}, "vault", "blobs"]),
    acknowledged=st.sampled_from([None, "", False, "false", True]),
)
def test_no_configuration_moves_plaintext_out_of_an_encrypted_store_unacknowledged(
    store_keys, target_keys, kind, target, crypto, acknowledged
):
    written = {"component": target, "acknowledgeUnencrypted": acknowledged}
    written["crypto"] = {"component": crypto, "keyName": "k"} if crypto else crypto
    gates = [{"name": "WorkflowPayloadOffload", "enabled": True}]
    spec = {"features": gates, "workflow": {"payloadOffload": written}}
    components = [
        component("shop", settings=PLACES | store_keys),
        component("shop", "blobs", kind, PLACES | target_keys, marked=False),
        component("shop", "vault", "crypto.dapr.localstorage", PLACES, marked=False),
    ]
    secrets = {("keys", "good"): "cd" * 32 + "\n", ("keys", "blank"): ""}
    configuration = resource("Configuration", "shop", "c", spec=spec)
    try:
        app = delivered.build_app(
            configuration, components, secrets, app_id="a", namespace="shop", environ={}
        )
    except ManifestError:
        # Refusing everything would be safe too.
        sound = store_keys == {"primaryEncryptionKey": ("keys", "good")} and not target_keys
        resolved = crypto == "vault" or (
            crypto is None and (acknowledged is True or target == "state")
        )
        assert not (sound and resolved)
        return
    chosen = app.blob_stores[app.configuration.offload.component]
    keyed = chosen.type == "state.redis" and chosen.metadata.get("primaryencryptionkey")
    assert not store_keys or keyed or crypto == "vault" or acknowledged is True
    assert app.state_store.is_encrypted == bool(store_keys)
