"""The first call to a sidecar, which tells apart the ways that an address can be wrong."""

import asyncio
from contextlib import closing, suppress
from urllib.parse import urlsplit

import aiohttp

from perdure_cli.connect.base import CannotConnect, Connection

_PROBE_TIMEOUT_SECONDS = 20.0
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_HTTP2_SETTINGS = 4


async def probe(connection: Connection) -> tuple[str, str]:
    """Returns the sidecar's app id and namespace."""
    where = urlsplit(connection.base_url).netloc
    not_a_sidecar = CannotConnect(
        f"What listens on {where} is not the HTTP API of a Perdure sidecar. Give the port of its "
        "--dapr-http-port as --address."
    )
    try:
        async with (
            asyncio.timeout(_PROBE_TIMEOUT_SECONDS),
            aiohttp.ClientSession(headers=connection.headers) as session,
            session.get(f"{connection.base_url}/perdure/v1/overview", allow_redirects=False) as got,
        ):
            body = await got.json()
    except TimeoutError:
        raise CannotConnect(
            f"{where} did not answer in {_PROBE_TIMEOUT_SECONDS:g} s. Check the address and the "
            "sidecar's log."
        ) from None
    except (aiohttp.ClientConnectorError, aiohttp.InvalidURL):
        raise CannotConnect(
            f"No sidecar answers at {where}. Start one with `perdure run`, give its HTTP port as "
            "--address, or add -k for Kubernetes."
        ) from None
    except (aiohttp.ClientError, ValueError):
        if await _speaks_http2(connection.base_url):
            raise CannotConnect(
                f"{where} is a gRPC port. Give the sidecar's HTTP port, which is 3500 unless "
                "--dapr-http-port says otherwise."
            ) from None
        raise not_a_sidecar from None
    match body:
        case {"appId": str(app_id), "namespace": str(namespace)}:
            return app_id, namespace
        case {"errorCode": "ERR_UNAUTHENTICATED"}:
            problem = "refused the API token" if connection.headers else "needs an API token"
            raise CannotConnect(f"The sidecar {problem}. Set DAPR_API_TOKEN to the sidecar's own.")
        case {"errorCode": code, "message": str(message)} if code != "ERR_NOT_FOUND":
            raise CannotConnect(f"The sidecar at {where} refused: {message}")
    raise not_a_sidecar


async def _speaks_http2(base_url: str) -> bool:
    url = urlsplit(base_url)
    with suppress(OSError, EOFError):
        async with asyncio.timeout(2):
            reader, writer = await asyncio.open_connection(url.hostname, url.port or 80)
            with closing(writer):
                writer.write(_HTTP2_PREFACE)
                return (await reader.readexactly(4))[3] == _HTTP2_SETTINGS
    return False
