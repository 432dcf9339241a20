import pytest

from tests.support.kubernetes import ApiServer


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    """Shared: mark tests `xdist_group("kubernetes")`, and give each `api_server.namespace()`."""
    with ApiServer(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server
