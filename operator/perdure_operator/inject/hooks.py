"""The preStop hooks with which a pod's activities finish before its app is told to stop.

`perdure_sidecar.pod.drain` serves them, and says how they work together.
"""

import re
from collections.abc import Mapping
from typing import Any

from perdure.pre_stop import SOCKET_NAME, WAIT_PATH
from perdure_operator.inject.values import shown

Object = dict[str, Any]

_KEPT_FOR_STOPPING = 5
_BIN = "(?:/bin/|/usr/bin/)?"
_ONLY_SLEEPS = re.compile(rf"(?:{_BIN}(?:ba)?sh -c )?{_BIN}sleep ([0-9]{{1,9}})s?")


def default_drain_seconds(grace_period: int) -> int:
    """The rest of the pod's grace period is for the app and the sidecar to stop in."""
    return max(grace_period - _KEPT_FOR_STOPPING, grace_period // 2)


def sidecar_lifecycle(scratch_dir: str) -> Object:
    command = ["python", "-I", "-m", "perdure_sidecar.pod.pre_stop", f"{scratch_dir}/{SOCKET_NAME}"]
    return {"preStop": {"exec": {"command": command}}}


def held(container: Object, port: int, *, replaces_sleep: bool) -> Object:
    """The container with a hook that waits for the drain, unless it has to keep its own.

    The kubelet makes the request, so the container's image needs no program for it.
    """
    lifecycle, path = container.get("lifecycle") or {}, WAIT_PATH
    if own := lifecycle.get("preStop"):
        if not replaces_sleep or (seconds := _sleep_of(own)) is None:
            return container
        path += f"?sleep={seconds}"
    hook = {"httpGet": {"path": path, "port": port}}
    return container | {"lifecycle": lifecycle | {"preStop": hook}}


def hold_apps(
    apps: Mapping[str, Object], port: int, *, replaces_sleep: bool
) -> tuple[list[Object], list[str]]:
    """A patch for the containers at those paths, and a warning for each that cannot be held.

    Any of them may be the worker, or something that its activities need.
    """
    patch, warnings = [], []
    for path, app in apps.items():
        if not path.startswith("/spec/containers/"):
            continue  # A native sidecar stops after these anyway.
        lifecycle = held(app, port, replaces_sleep=replaces_sleep)["lifecycle"]
        if lifecycle != app.get("lifecycle"):
            patch.append({"op": "add", "path": f"{path}/lifecycle", "value": lifecycle})
        elif WAIT_PATH not in str(lifecycle["preStop"]):
            warnings.append(
                f"The container {shown(app.get('name', ''))} has its own preStop hook, so a deploy "
                f"may repeat activities that it runs. End that hook with a GET of "
                f"http://127.0.0.1:{port}{WAIT_PATH}, which waits for them."
            )
    return patch, warnings


def _sleep_of(hook: Object) -> int | None:
    """How long the hook sleeps, if that is all it does."""
    if sleep := hook.get("sleep"):
        return int(sleep.get("seconds") or 0)
    command = (hook.get("exec") or {}).get("command") or ()
    match = _ONLY_SLEEPS.fullmatch(" ".join(command).strip())
    return int(match[1]) if match else None
