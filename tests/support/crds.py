"""Puts the repository's CustomResourceDefinitions on an `ApiServer`."""

from pathlib import Path

CRDS = Path(__file__).parents[2] / "crds"


def install_crds(api_server):
    api_server.kubectl("apply", "--server-side", "--force-conflicts", "-f", CRDS)
    api_server.kubectl("wait", "--for=condition=Established", "--timeout=120s", "-f", CRDS)
