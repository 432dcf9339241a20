"""The working tree offers everything that the release did. It may offer more.

If this fails, users' scripts, manifests or dashboards would break. Bring back what is missing.
"""

import pytest

from tests.compatibility.surface import (
    assert_nothing_is_missing,
    cluster,
    commands,
    operator,
    schemas,
)
from tests.compatibility.surface.operator import Operator, install_crds_of
from tests.compatibility.trees import WORKING_TREE, released_tree, tree_of
from tests.support.kubernetes import ApiServer
from tests.support.pods import pod_with

OBSERVERS = {"commands": commands, "schemas": schemas, "cluster": cluster}


@pytest.mark.parametrize("part", OBSERVERS)
def test_nothing_that_was_released_is_missing(tmp_path, part):
    assert_nothing_is_missing(part, OBSERVERS[part].observe(WORKING_TREE, tmp_path))


def test_an_upgraded_operator_keeps_its_certificate_authority_and_all_that_it_offered(tmp_path):
    release = released_tree()
    with ApiServer(tmp_path / "api") as api_server:
        install_crds_of(release, api_server)
        with Operator(tmp_path / "old", api_server, release) as old:
            assert tree_of(old) == release
            authority, trust = old.secret("perdure-ca"), old.trust()

        install_crds_of(WORKING_TREE, api_server)
        with Operator(tmp_path / "new", api_server, WORKING_TREE) as new:
            assert authority.items() <= new.secret("perdure-ca").items()
            assert new.review(pod_with(), trust)["allowed"]
            assert_nothing_is_missing("operator", operator.observe_running(new))
