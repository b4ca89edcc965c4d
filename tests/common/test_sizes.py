"""Any text gives either its exact size or a clear refusal."""

from decimal import Decimal, localcontext

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lorakeet.common.sizes import format_size, parse_size

LARGEST = 2**63 - 1
BYTES_BY_UNIT = {"": 1, "B": 1}
for power, prefix in enumerate("KMGT", start=1):
    BYTES_BY_UNIT |= {prefix: 1024**power, f"{prefix}iB": 1024**power, f"{prefix}B": 1000**power}

FRAGMENTS = ["0", "1", "9" * 20, "9" * 400, ".", ",", "-", "+", "_", "e", "inf", "nan", " ", "\n", "\0", "²", "٣", "/"]
near_sizes = st.lists(st.sampled_from([*FRAGMENTS, *BYTES_BY_UNIT]), max_size=6).map("".join)


@given(st.text() | near_sizes)
@example("9" * 400)
@example("9" * 5000 + "GiB")
@example("16777216TiB")
def test_any_text_is_a_size_or_is_refused_clearly(text):
    try:
        size = parse_size(text)
    except ValueError as error:
        refusal = str(error)
    else:
        assert 1 <= size <= LARGEST
        return
    assert "is not a size" in refusal
    assert len(refusal) < 300


@given(
    number=st.decimals(min_value=1, max_value=8_000_000, places=3),
    gap=st.sampled_from(["", " "]),
    unit=st.sampled_from(list(BYTES_BY_UNIT)),
    spell=st.sampled_from([str, str.lower, str.upper]),
)
@example(number=Decimal("4.35"), gap="", unit="MB", spell=str)
@example(number=Decimal(LARGEST), gap="", unit="", spell=str)
def test_a_size_is_exact(number, gap, unit, spell):
    with localcontext(prec=50):
        expected = int(number * BYTES_BY_UNIT[unit])
    assert parse_size(f"{number}{gap}{spell(unit)}") == expected


@given(st.integers(1, 2**62))
def test_a_formatted_size_reads_back_to_within_its_rounding(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize("text", ["", "0", "0.5", "-1", "1e3", "1,5GiB", "1 GiBs", "GiB", "8388608TiB"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)
