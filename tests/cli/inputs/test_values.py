import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inkmill.cli.inputs.values import parse_number


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**63), st.sampled_from(["", ",", ".", " ", "\xa0", "\u202f", "'"]))
def test_a_whole_number_in_any_locale_is_read_exactly_or_called_ambiguous(number, mark):
    text = f"{number:,}".replace(",", mark)
    if mark in (",", ".") and 1000 <= number < 10**6 and number % 1000 == 0:
        with pytest.raises(ValueError, match=f"could mean {number // 1000} or {number}"):
            parse_number(text, whole=True)
    else:
        assert parse_number(text, whole=True) == number


@pytest.mark.parametrize(
    ("text", "whole", "maximum", "value"),
    [
        ("4,5", False, None, 4.5),
        (",5", False, None, 0.5),
        ("1.234,5", False, None, 1234.5),
        ("1,234.5", False, None, 1234.5),
        ("4,500", False, 100, 4.5),
        ("0,125", False, None, 0.125),
        ("2,5E-01", False, None, 0.25),
        ("1024,00", True, None, 1024),
        ("40.000", True, 200, 40),
        ("'12", True, None, 12),
        ("\N{MINUS SIGN}3", True, None, -3),
    ],
)
def test_the_fields_type_and_range_settle_what_a_mark_means(text, whole, maximum, value):
    assert parse_number(text, whole=whole, maximum=maximum) == value


@pytest.mark.parametrize(
    ("text", "whole", "words"),
    [
        ("1,234", False, "could mean 1.234 or 1234"),
        ("1.23457E+11", True, "lost its last digits"),
        ("4,5", True, "whole number"),
        ("1,2,3", False, "should be a number"),
        ("NaN", False, "should be a number"),
    ],
)
def test_a_number_is_never_guessed(text, whole, words):
    with pytest.raises(ValueError, match=words):
        parse_number(text, whole=whole)
