"""The digests that commits keep up to date are those of what is then stored."""

from hypothesis import given, settings
from hypothesis import strategies as some

from perdure_sidecar.core.records import Section, Write
from perdure_sidecar.signing import digests
from perdure_sidecar.signing.digests import Digests

sections = some.sampled_from([Section.HISTORY, Section.INBOX])
numbers = some.sampled_from([-(2**63), -65, -1, 0, 1, 63, 64, 65, 4095, 4096, 2**40, 2**63 - 1])
writes = some.builds(
    Write,
    *(some.just("w"), some.none(), some.none()),
    clear=some.lists(sections, max_size=1).map(tuple),
    remove=some.lists(some.tuples(sections, numbers), max_size=4),
    put=some.lists(some.tuples(sections, numbers, some.sampled_from([b"", b"1", b"1:"]))),
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(some.lists(writes, max_size=6))
def test_two_states_have_the_same_digest_exactly_if_they_are_the_same(changes):
    stored, kept, seen = {section: {} for section in Section}, Digests({}), {}
    for write in changes:
        for section in write.clear:
            stored[section] = {}
        for section, number in write.remove:
            stored[section].pop(number, None)
        for section, number, data in write.put:
            stored[section][number] = data
        kept.apply(write)
        loaded = Digests(stored)
        assert (kept.roots, kept.footprint) == (loaded.roots, loaded.footprint)
        for section, entries in stored.items():
            assert seen.setdefault(kept.roots[section], dict(entries)) == entries


def test_a_commit_hashes_no_more_for_a_long_history_than_two_full_nodes(monkeypatch):
    long, hashed = Digests({Section.HISTORY: dict.fromkeys(range(0, 100_000, 2), b"event")}), []
    sha256 = digests.sha256
    monkeypatch.setattr(digests, "sha256", lambda data: hashed.append(data) or sha256(data))
    long.apply(Write("w", None, None, put=((Section.HISTORY, 100_000, b"event"),)))
    assert len(hashed) == 4
    assert sum(map(len, hashed)) < 2 * 64 * 32


def test_the_stored_format_stays_as_it_is():
    found = Digests({Section.INBOX: {-1: b"a", 0: b"b", 1: b"", 5000: b"c"}}).roots[Section.INBOX]
    assert found.hex() == "7b913838a21ae24aa87298f6150895dadd74fd6825898ccda93ebe7c63353217"
