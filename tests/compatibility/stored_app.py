"""The app whose workflows the fixtures hold, and the sidecars that it runs on.

The stored histories are replayed on this code, so its workflows must keep their steps.
"""

from datetime import timedelta

from dapr.ext.workflow import when_any

from tests.compatibility.workers import sdk_worker
from tests.support.sidecar import Sidecar

APPS = ("plain", "encrypted")
LARGE = "large " * 200
"""A payload above the offload threshold."""
STATE_KEY = "000102030405060708090a0b0c0d0e0f" * 2
PAYLOAD_KEY = "f0f1f2f3f4f5f6f7f8f9fafbfcfdfeff" * 2


def call(ctx, plan):
    activity, value = plan
    return (yield ctx.call_activity(activity, input=value))


def fail(ctx, message):
    yield ctx.call_activity("echo", input=message)
    raise ValueError(message)


def wait(ctx, value):
    """Its deadline is centuries away, and must not fire."""
    value = yield ctx.call_activity("echo", input=value)
    ctx.set_custom_status("waiting")
    event = ctx.wait_for_external_event("go")
    first = yield when_any([event, ctx.create_timer(timedelta(days=200 * 365))])
    return [value, event.get_result()] if first is event else "the deadline fired"


def sleep(ctx, value):
    yield ctx.create_timer(timedelta(days=1))
    return (yield ctx.call_activity("echo", input=value))


def parent(ctx, value):
    return (yield ctx.call_child_workflow("wait", input=value, instance_id="child"))


def worker(sidecar, **activities):
    """A stock SDK worker with these workflows. Each activity takes only its input."""
    bodies = {name: lambda _, value, body=body: body(value) for name, body in activities.items()}
    return sdk_worker(sidecar, (call, fail, wait, sleep, parent), bodies)


def _component(name, kind, **settings):
    items = [{"name": key, "value": value} for key, value in settings.items()]
    return {
        "apiVersion": "dapr.io/v1alpha1",
        "kind": "Component",
        "metadata": {"name": name},
        "spec": {"type": kind, "version": "v1", "metadata": items},
    }


def sidecar_of(app, store, **options):
    """A sidecar, not started yet, for one of `APPS` on one of `stores.KINDS`.

    `plain` takes the default path and offloads to the store. On SQLite its workflows are in the
    embedded database. `encrypted` takes the fast path, and offloads to a directory under a key.
    """
    state = dict(store.settings)
    offload = {"threshold": "1Ki", "component": "statestore"}
    components = []
    if app == "encrypted" or store.component_type != "state.sqlite":
        state["actorStateStore"] = "true"
    if app == "encrypted":
        state["primaryEncryptionKey"] = STATE_KEY
        keys = store.directory / "keys"
        keys.mkdir(exist_ok=True)
        (keys / "first").write_text(PAYLOAD_KEY)
        offload |= {"component": "blobs", "crypto": {"component": "vault", "keyName": "first"}}
        components = [
            _component("blobs", "bindings.localstorage", rootPath=str(store.blobs)),
            _component("vault", "crypto.dapr.localstorage", path=str(keys)),
        ]
    sidecar = Sidecar(
        store.directory / app,
        app_id=app,
        fast_path=app == "encrypted",
        features=["WorkflowPayloadOffload"],
        workflow={"payloadOffload": offload},
        components=[_component("statestore", store.component_type, **state), *components],
        **options,
    )
    sidecar.data_dir = store.directory / "embedded"
    return sidecar
