import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.units import parse_bool, parse_duration, parse_quantity


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_duration, "0", 0),
        (parse_duration, "1.5h", 5400),
        (parse_duration, "-2h45m", -9900),
        (parse_duration, "1m500ms", 60.5),
        (parse_duration, "3\u00b5s", 3e-6),
        (parse_quantity, "4Mi", 4194304),
        (parse_quantity, "1.5Ki", 1536),
        (parse_quantity, "500k", 500000),
        (parse_quantity, "1e3", 1000),
        (parse_quantity, "1E", 10**18),
        (parse_quantity, "4", 4),
        (parse_bool, " Yes", True),
        (parse_bool, "OFF", False),
    ],
)
def test_values(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "advice"),
    [
        (parse_duration, "7d", "168h"),
        (parse_duration, "PT1H", "ISO 8601"),
        (parse_duration, "30", "30s"),
        (parse_duration, "", "90s"),
        (parse_duration, "9999999h", "too long"),
        (parse_duration, "1" * 5000 + "s", "too many"),
        (parse_quantity, "4MB", "4Mi"),
        (parse_quantity, "16m", "16Mi"),
        (parse_quantity, "1e99", "too large"),
        (parse_bool, "ture", "true or false"),
    ],
)
def test_refusals_give_a_remedy(parse, text, advice):
    with pytest.raises(ValueError, match=advice):
        parse(text)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 9999), st.integers(0, 999), st.integers(0, 999))
def test_the_terms_of_a_duration_add_up(hours, minutes, seconds):
    assert parse_duration(f"{hours}h{minutes}m{seconds}s") == hours * 3600 + minutes * 60 + seconds
