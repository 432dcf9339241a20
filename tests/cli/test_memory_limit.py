"""A sidecar's caches and budgets follow its memory limit."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import memory
from perdure.manifests import load_app
from perdure_sidecar.options import settings_for
from tests.operator.test_inject import parsed, sidecar_for, warnings_for  # noqa: F401

MIB = 1 << 20


@pytest.mark.parametrize(
    ("name", "text", "share"),
    [
        ("memory.max", f"{304 * MIB}\n", 0.5),
        ("memory.max", "max\n", 1),
        ("memory/memory.limit_in_bytes", f"{200 * MIB}\n", 0.25),
        ("memory/memory.limit_in_bytes", "9223372036854771712\n", 1),
        ("other", "", 1),
    ],
)
def test_the_limit_is_read_from_either_version_of_control_groups(tmp_path, name, text, share):
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text(text)
    assert memory.share_under(memory.container_limit(tmp_path)) == share


@settings(derandomize=True, max_examples=50)
@given(st.integers(1, 1024 * MIB), st.integers(0, 1024 * MIB))
def test_more_memory_never_makes_a_budget_smaller_and_none_is_empty(limit, more):
    assert 0 < memory.share_under(limit) <= memory.share_under(limit + more) <= 1


@pytest.mark.parametrize(
    ("flags", "cache", "share"),
    [
        ([], 32, 0.5),
        (["--memory-limit=200Mi"], 16, 0.25),
        (["--memory-limit=0"], 64, 1),
        (["--instance-cache-size=100Mi"], 100, 0.5),
    ],
)
def test_what_is_set_by_hand_wins(parsed, monkeypatch, flags, cache, share):  # noqa: F811
    monkeypatch.setattr(memory, "container_limit", lambda: 304 * MIB)
    options = parsed({"args": [*sidecar_for()["args"], *flags]})
    app = load_app((), (), app_id="orders", namespace="default", environ={})
    chosen = settings_for(options, app.configuration, {})
    assert (chosen.cache_bytes, chosen.memory_share) == (cache * MIB, share)


def test_a_pod_with_too_small_a_limit_is_warned():
    [warning] = warnings_for({"sidecar-memory-limit": "128Mi"})
    assert "128 MiB" in warning
    assert "at least 192Mi" in warning
    assert warnings_for({"sidecar-memory-limit": "192Mi"}) == []
