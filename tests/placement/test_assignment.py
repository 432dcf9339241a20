from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.placement import SHARD_COUNT, Member
from perdure_scheduler.placement.assignment import NO_OWNERS, Candidate, assign


def candidate(number, had_worker=True, draining=False):
    return Candidate(Member(str(number), f"host-{number}:1"), had_worker, draining)


groups = st.lists(
    st.builds(candidate, st.integers(0, 9), st.booleans(), st.booleans()),
    unique_by=lambda each: each.member,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(groups, max_size=5))
def test_shards_are_even_and_move_only_from_a_loser_to_a_gainer(history):
    before = NO_OWNERS
    for group in history:
        after = assign(before, group)
        staying = [each for each in group if not each.draining]
        takers = [each for each in staying if each.had_worker] or staying
        had, has = Counter(before), Counter(after)
        assert set(has) == ({each.member for each in takers} or {None})
        assert max(has.values()) - min(has.values()) <= 1
        for old, new in zip(before, after, strict=True):
            assert old == new or (has[old] < had[old] and has[new] > had[new])
        assert assign(after, group[::-1]) == after
        before = after


def test_a_fourth_member_takes_a_quarter():
    three = assign(NO_OWNERS, [candidate(number) for number in range(3)])
    four = assign(three, [candidate(number) for number in range(4)])
    assert sum(old != new for old, new in zip(three, four, strict=True)) == 64


def test_more_members_than_shards():
    owners = assign(NO_OWNERS, [candidate(number) for number in range(300)])
    assert len(set(owners)) == SHARD_COUNT
