import pytest

from tests.support.blob_servers import Azurite, SeaweedFS
from tests.support.servers import Postgres, Redis


def _shared(server_type, name):
    @pytest.fixture(scope="session", name=name)
    def fixture(tmp_path_factory):
        with server_type(tmp_path_factory.mktemp(name)) as server:
            yield server

    return fixture


# Shared, so a test that harms a server leaves it as it found it.
s3 = _shared(SeaweedFS, "s3")
azure = _shared(Azurite, "azure")
postgres = _shared(Postgres, "postgres")
redis = _shared(Redis, "redis")
