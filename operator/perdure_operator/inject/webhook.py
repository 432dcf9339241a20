"""The admission webhook that gives annotated pods their sidecar, and checks Configurations."""

import asyncio
import json
import logging
import ssl
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from pathlib import Path

from aiohttp import web

from perdure.status_ports import listen
from perdure_operator.inject.patch import inject
from perdure_operator.inject.values import Refusal
from perdure_operator.kube import Object, loads
from perdure_operator.pki.keeper import Pki
from perdure_operator.settings import OperatorSettings
from perdure_operator.validation import validate

log = logging.getLogger(__name__)

_MAX_REVIEW_BYTES = 8 << 20
"""The API server takes objects of up to 3 MiB, which grow when it writes them as JSON."""
_CLOSING_GRACE = 2.0


async def serve(settings: OperatorSettings, pki: Pki, listening: asyncio.Event) -> None:
    """Runs until cancelled, and sets `listening` once its port is open. Start `pki` first."""

    async def answer(decide: Callable[[Object], Object], http: web.Request) -> web.Response:
        try:
            request = (await http.json(loads=loads))["request"]
            uid = request["uid"]
        except (ValueError, LookupError, TypeError):
            raise web.HTTPBadRequest(text="Send an admission.k8s.io/v1 AdmissionReview.") from None
        response = {"uid": uid, **decide(request)}
        return web.json_response(
            {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        )

    def mutate(request: Object) -> Object:
        return _decide(request, settings, pki.trust_bundle.decode())

    app = web.Application(client_max_size=_MAX_REVIEW_BYTES)
    app.router.add_post("/mutate", partial(answer, mutate))
    check = partial(validate, beside_dapr=settings.beside_dapr)
    app.router.add_post("/validate", partial(answer, check))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_CLOSING_GRACE)
    await runner.setup()
    try:
        tls = _RenewedTls(*pki.server_files).context
        bound = listen(settings.listen_address, settings.webhook_port, "--webhook-port")
        await web.SockSite(runner, bound, ssl_context=tls).start()
        listening.set()
        await asyncio.Future()
    finally:
        await runner.cleanup()


def _decide(request: Object, settings: OperatorSettings, trust_anchors: str) -> Object:
    is_pod = (request.get("kind") or {}).get("kind") == "Pod"
    if not is_pod or request.get("operation") != "CREATE":
        return {"allowed": True}
    try:
        patch, warnings = inject(request.get("object") or {}, settings, trust_anchors)
    except Refusal as refusal:
        log.info("refused a pod: %s", refusal, extra={"pod_namespace": request.get("namespace")})
        return {"allowed": False, "status": {"code": 400, "message": str(refusal)}}
    response: Object = {"allowed": True, "warnings": warnings}
    if patch:
        encoded = b64encode(json.dumps(patch).encode()).decode()
        response |= {"patchType": "JSONPatch", "patch": encoded}
    return response


class _RenewedTls:
    """Gives each new connection the latest certificate, and leaves open ones alone."""

    def __init__(self, certificate: Path, key: Path) -> None:
        self._files = certificate, key
        self._loaded = certificate.read_bytes()
        self.context = self._latest = self._load()
        # OpenSSL calls this in every handshake, whether or not the client names a server.
        self.context.sni_callback = self._choose

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(*self._files)
        return context

    def _choose(self, link: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _: object) -> None:
        try:
            if (current := self._files[0].read_bytes()) != self._loaded:
                self._latest, self._loaded = self._load(), current
        except OSError as error:
            log.warning("keeping the webhook's previous certificate: %s", error)
        link.context = self._latest
