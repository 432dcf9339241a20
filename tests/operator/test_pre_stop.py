"""The preStop hooks: what the operator adds to a pod, and how the sidecar answers them."""

import asyncio
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from perdure_operator.inject.patch import inject
from perdure_operator.inject.values import Refusal
from perdure_sidecar.pod import drain
from tests.operator.test_inject import ANCHORS, SETTINGS, admitted
from tests.operator.test_inject_beside_daprd import NATIVE, annotated, both
from tests.support.pods import container_named, pod_with, variables_of

WAIT = {"httpGet": {"path": "/perdure/pre-stop", "port": 3501}}
SLEEP = {"sleep": {"seconds": 10}}


def hook_of(name, pod):
    return container_named(name, pod).get("lifecycle", {}).get("preStop")


def with_hook(hook, annotations=None):
    pod = pod_with(annotations)
    pod["spec"]["containers"][0]["lifecycle"] = {"preStop": hook, "postStart": SLEEP}
    return pod


def running(*command):
    return {"exec": {"command": list(command)}}


@pytest.mark.parametrize("native", ["true", "false"])
def test_every_ordinary_container_waits_and_only_the_sidecars_hook_drains(native):
    others = [{"name": "migrate"}, {"name": "proxy", "restartPolicy": "Always"}]
    pod = admitted(pod_with({"enable-native-sidecar": native}, initContainers=others))
    pod["spec"]["containers"].append({"name": "added-by-a-later-webhook"})
    pod = admitted(pod)
    assert hook_of("app", pod) == hook_of("added-by-a-later-webhook", pod) == WAIT
    assert hook_of("migrate", pod) is hook_of("proxy", pod) is None
    assert hook_of("daprd", pod)["exec"]["command"][-1] == "/var/run/perdure/drain.sock"
    assert inject(pod, SETTINGS, ANCHORS) == ([], [])


@pytest.mark.parametrize(
    ("grace", "asked", "seconds"),
    [
        (30, "", "25"),
        (600, "", "595"),
        (6, "", "3"),
        (1, "", None),
        (30, "9", "9"),
        (30, "0", None),
    ],
)
def test_the_wait_follows_the_grace_period_or_the_annotation(grace, asked, seconds):
    own = {"drain-seconds": asked}
    pod = admitted(annotated({"enabled": ""}, own, terminationGracePeriodSeconds=grace))
    assert variables_of(container_named("daprd", pod)).get("PERDURE_DRAIN_SECONDS") == seconds
    assert bool(hook_of("app", pod)) == bool(hook_of("daprd", pod)) == bool(seconds)


def test_a_wait_that_cannot_be_kept_is_warned_of_and_nonsense_is_refused():
    def warnings(text):
        pod = annotated({"enabled": ""}, {"drain-seconds": text})
        return inject(pod, SETTINGS, ANCHORS).warnings

    assert "Raise terminationGracePeriodSeconds" in warnings("30")[0]
    with pytest.raises(Refusal, match=r"perdure\.io/drain-seconds: .* whole number"):
        warnings("soon")


@pytest.mark.parametrize(
    "hook", [SLEEP, running("sleep", "10"), running("/bin/sh", "-c", "/bin/sleep 10s\n")]
)
def test_a_hook_that_only_sleeps_also_waits(hook):
    lifecycle = container_named("app", admitted(with_hook(hook)))["lifecycle"]
    waits = {"httpGet": {"path": "/perdure/pre-stop?sleep=10", "port": 3501}}
    assert lifecycle == {"preStop": waits, "postStart": SLEEP}


@pytest.mark.parametrize(
    ("hook", "annotations"),
    [
        (running("sh", "-c", "sleep 10; nginx -s quit"), {}),
        (running("/opt/gosleep", "10"), {}),
        ({"httpGet": {"path": "/quit", "port": 8080}}, {}),
        (SLEEP, {"enable-native-sidecar": "false"}),
        (SLEEP, {"sidecar-image": "perdure:older"}),
    ],
)
def test_any_other_hook_is_kept_with_a_warning(hook, annotations):
    pod = with_hook(hook, annotations)
    [warning] = inject(pod, SETTINGS, ANCHORS).warnings
    assert "'app' has its own preStop hook" in warning
    assert hook_of("app", admitted(pod)) == hook
    assert hook_of("daprd", admitted(pod))


def test_a_restored_pod_whose_sidecar_has_no_hook_gets_none():
    pod = admitted(pod_with())
    for name in ("app", "daprd"):
        del container_named(name, pod)["lifecycle"]
    assert inject(pod, SETTINGS, ANCHORS).patch == []


def test_daprd_outlives_the_activities_that_call_it():
    wait = {"httpGet": WAIT["httpGet"] | {"port": 3511}}
    assert [hook_of(name, both()) for name in ("app", "daprd")] == [wait, wait]
    assert [hook_of(name, both(NATIVE)) for name in ("app", "daprd")] == [wait, None]
    assert "exec" in hook_of("perdure", both())


class Pod:
    """A sidecar's side of the hooks, with workers that are busy until `idle` is set."""

    def __init__(self):
        self.draining, self.idle = asyncio.Event(), asyncio.Event()

    async def finish_work(self):
        self.draining.set()
        await self.idle.wait()

    async def app_hook(self, query=""):
        async with self.client.get(WAIT["httpGet"]["path"] + query) as reply:
            return reply.status

    async def sidecar_hook(self):
        *arguments, path = hook_of("daprd", admitted(pod_with()))["exec"]["command"][1:]
        process = await asyncio.create_subprocess_exec(sys.executable, *arguments, Path(path).name)
        return await process.wait()

    @asynccontextmanager
    async def serving(self, seconds, *, started=True):
        hooks, app = drain.PodDrain(seconds, Path("drain.sock")), web.Application()
        app.add_routes([hooks.route()])
        async with TestClient(TestServer(app)) as self.client, AsyncExitStack() as stack:
            if started:
                await hooks.listen(self.finish_work, stack)
            yield


@pytest.fixture
def pod(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path has to be short.
    return Pod()


async def test_both_hooks_return_once_the_workers_are_idle(pod, monkeypatch):
    monkeypatch.setattr(drain, "BEGIN_TIMEOUT_SECONDS", 600)
    async with pod.serving(600):
        hooks = [asyncio.create_task(hook()) for hook in (pod.app_hook, pod.sidecar_hook)]
        await pod.draining.wait()
        assert await pod.app_hook("?sleep=-1") == 400
        assert not any(hook.done() for hook in hooks)
        pod.idle.set()
        assert await asyncio.gather(*hooks) == [204, 0]


async def test_they_return_at_the_deadline_and_the_log_gives_the_remedy(pod, caplog):
    async with pod.serving(0.05):
        assert (await pod.sidecar_hook(), await pod.app_hook()) == (0, 204)
    assert "terminationGracePeriodSeconds" in caplog.text


async def test_the_apps_hook_alone_drains_nothing_and_still_sleeps(pod, monkeypatch):
    monkeypatch.setattr(drain, "BEGIN_TIMEOUT_SECONDS", 0.01)
    async with pod.serving(600):
        clock = asyncio.get_running_loop().time
        began = clock()
        assert await pod.app_hook("?sleep=1") == 204
        assert clock() - began > 0.9
        assert not pod.draining.is_set()


async def test_a_sidecar_that_is_starting_holds_nothing(pod, monkeypatch):
    monkeypatch.setattr(drain, "BEGIN_TIMEOUT_SECONDS", 600)
    async with pod.serving(600, started=False):
        assert (await pod.sidecar_hook(), await pod.app_hook()) == (0, 204)
