"""Reaches the sidecar of a pod through kubectl, and so with the user's own context and logins."""

import asyncio
import base64
import json
import os
import re
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

from perdure_cli.connect.base import CannotConnect

_TIMEOUT_SECONDS = 60.0
"""It is long because a login plugin may be waiting for the user."""
_HTTP_PORT = "dapr-http"


class _Sidecar(NamedTuple):
    pod: str
    app_id: str
    port: int
    token: dict[str, Any]
    """The container's DAPR_API_TOKEN variable, or nothing."""
    serving: bool
    pod_is_ready: bool


@asynccontextmanager
async def forwarded(
    namespace: str, app_id: str | None
) -> AsyncIterator[tuple[str, str, str, asyncio.Future[None]]]:
    """Forwards a loopback port to a ready sidecar of the app.

    Yields the address, the pod, its API token if the user may read it, and `Connection.lost`.
    """
    sidecar = _choose(await _sidecars(namespace), namespace, app_id)
    token = await _token(namespace, sidecar.token)
    target = f"pod/{sidecar.pod}", f":{sidecar.port}"
    # One pipe for both, so that reading it keeps kubectl from ever blocking on its own output.
    async with _kubectl(
        namespace, "port-forward", "--address=127.0.0.1", *target, errors=asyncio.subprocess.STDOUT
    ) as process:
        assert process.stdout
        address = await _forwarding_address(process.stdout, sidecar.pod)
        lost = asyncio.create_task(_until_exit(process.stdout))
        try:
            yield address, sidecar.pod, token, lost
        finally:
            lost.cancel()


async def serving_pods(namespace: str) -> dict[str, set[str]]:
    """For each app of the namespace, in order of name, the pods whose sidecar is ready."""
    sidecars = await _sidecars(namespace)
    return {
        app_id: {each.pod for each in sidecars if each.app_id == app_id and each.serving}
        for app_id in sorted({each.app_id for each in sidecars})
    }


async def _sidecars(namespace: str) -> list[_Sidecar]:
    pods = (await _get(namespace, "pods"))["items"]
    sidecars = [found for pod in pods if (found := _sidecar_in(pod)) and found.app_id]
    if not sidecars:
        raise CannotConnect(
            f"No pod in namespace {namespace!r} has a Perdure sidecar. Check -n, and kubectl's "
            "current context."
        )
    return sidecars


def _sidecar_in(pod: dict[str, Any]) -> _Sidecar | None:
    spec, status = pod["spec"], pod.get("status", {})
    statuses = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    ready = {each["name"] for each in statuses if each.get("ready")}
    for container in spec.get("initContainers", []) + spec["containers"]:
        ports = {port.get("name"): port["containerPort"] for port in container.get("ports", [])}
        flags = dict(flag.partition("=")[::2] for flag in container.get("args", []))
        if _HTTP_PORT in ports and "--app-id" in flags:
            variables = {each["name"]: each for each in container.get("env", [])}
            return _Sidecar(
                pod["metadata"]["name"],
                flags["--app-id"],
                ports[_HTTP_PORT],
                variables.get("DAPR_API_TOKEN", {}),
                serving=container["name"] in ready and "deletionTimestamp" not in pod["metadata"],
                pod_is_ready=len(ready) == len(statuses),
            )
    return None


def _choose(sidecars: list[_Sidecar], namespace: str, app_id: str | None) -> _Sidecar:
    apps = sorted({each.app_id for each in sidecars})
    if app_id is None and len(apps) == 1:
        app_id = apps[0]
    if app_id not in apps:
        cause = "runs several apps" if app_id is None else f"has no pod of {app_id!r}"
        raise CannotConnect(f"Namespace {namespace!r} {cause}. Give -a one of: {', '.join(apps)}.")
    serving = [each for each in sidecars if each.app_id == app_id and each.serving]
    if not serving:
        raise CannotConnect(
            f"No pod of {app_id!r} has a ready sidecar. See why with: kubectl describe pods "
            f"-n {namespace}"
        )
    # An app that keeps crashing is when these commands are needed, so its sidecar will do.
    return max(serving, key=lambda each: each.pod_is_ready)


async def _token(namespace: str, variable: dict[str, Any]) -> str:
    if source := variable.get("valueFrom", {}).get("secretKeyRef"):
        with suppress(CannotConnect, KeyError, ValueError):  # DAPR_API_TOKEN may still serve.
            secret = await _get(namespace, f"secret/{source['name']}")
            return base64.b64decode(secret["data"][source["key"]]).decode()
    return str(variable.get("value", ""))


async def _get(namespace: str, resource: str) -> Any:
    async with _kubectl(namespace, "get", resource, "--output=json") as process:
        try:
            output, errors = await asyncio.wait_for(process.communicate(), _TIMEOUT_SECONDS)
        except TimeoutError:
            raise _failed(
                f"get {resource}", f"No answer in {_TIMEOUT_SECONDS:g} s.".encode()
            ) from None
    if process.returncode:
        raise _failed(f"get {resource}", errors)
    return json.loads(output)


async def _forwarding_address(output: asyncio.StreamReader, pod: str) -> str:
    last_line = b""
    with suppress(TimeoutError):
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            async for line in output:
                if found := re.match(rb"Forwarding from (127\.0\.0\.1:\d+)", line):
                    return found[1].decode()
                last_line = line.strip() or last_line
    raise _failed(f"forward a port to {pod}", last_line)


async def _until_exit(output: asyncio.StreamReader) -> None:
    while await output.read(1 << 16):
        pass


@asynccontextmanager
async def _kubectl(
    namespace: str, *arguments: str, errors: int = asyncio.subprocess.PIPE
) -> AsyncIterator[asyncio.subprocess.Process]:
    try:
        process = await asyncio.create_subprocess_exec(
            *("kubectl", f"--namespace={namespace}", *arguments),
            stdout=asyncio.subprocess.PIPE,
            stderr=errors,
        )
    except OSError as error:
        raise CannotConnect(
            f"-k needs kubectl, which cannot be run: {error.strerror}. Install it, or check PATH."
        ) from None
    try:
        yield process
    finally:
        if process.returncode is None:
            # `process.kill` could reap it, and asyncio would then warn of an unknown child.
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
        await process.wait()


def _failed(to_do: str, output: bytes) -> CannotConnect:
    message = f"kubectl could not {to_do}. Check its context and your rights there."
    last_line = output.decode(errors="replace").strip().rpartition("\n")[2]
    return CannotConnect(f"{message} It said: {last_line or 'nothing'}")
