"""The soak's rule tells growth from a warm-up and from a sawtooth."""

import pytest

from tests.soak.levels import Level


@pytest.mark.parametrize(
    ("samples", "holds"),
    [
        ([min(n, 25) for n in range(90)], True),
        ([100 + 5 * (n % 15) for n in range(90)], True),
        ([3] * 60 + [4] * 30, True),
        (list(range(90)), False),
        ([100 + n for n in range(90)], False),
        ([100] * 85 + [120] * 5, True),
        ([100] * 70 + [120] * 20, False),
    ],
)
def test_only_what_still_grows_in_the_last_third_fails(samples, holds):
    assert Level.of(samples).holds(slack=1) == holds
