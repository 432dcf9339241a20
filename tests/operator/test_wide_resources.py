import pytest

from perdure.manifests import ManifestError, delivered
from perdure_operator.review import review


def configuration(keys):
    return {
        "apiVersion": "dapr.io/v1alpha1",
        "kind": "Configuration",
        "metadata": {"name": "wide", "namespace": "shop"},
        "spec": {f"unknown{number}": 1 for number in range(keys)},
    }


def test_a_resource_too_wide_to_check_quickly_is_refused_unread():
    assert review(configuration(10)).problems == []
    [problem] = review(configuration(30_000)).problems
    assert problem == "it has more than 2,500 values. Remove what is not needed."
    with pytest.raises(ManifestError, match=r"shop/wide.*more than 2,500 values"):
        delivered.read_configuration(configuration(30_000))
