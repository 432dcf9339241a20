import itertools
from contextlib import ExitStack

import pytest

from tests.support.cluster import Cluster

_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), tls=True) as cluster:
        yield cluster


@pytest.fixture
def app_id():
    return f"shop-{next(_numbers)}"


@pytest.fixture
def replica(cluster, app_id):
    """Makes a sidecar that is not started yet, and ends with the test."""
    with ExitStack() as stack:
        yield lambda **settings: stack.push(cluster.sidecar(**{"app_id": app_id} | settings))
