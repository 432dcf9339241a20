"""The metrics port, which answers on every path."""

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from perdure.metrics import CONTENT_TYPE, Registry


def metrics_application(registry: Registry) -> web.Application:
    process = CollectorRegistry()
    ProcessCollector(registry=process)

    async def scrape(_: web.Request) -> web.Response:
        body = registry.render() + generate_latest(process)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    app = web.Application()
    app.router.add_get("/{path:.*}", scrape)
    return app
