import pytest

from ebpf_trace.views import units


@pytest.mark.parametrize(
    ("spell", "value", "text"),
    [
        (units.duration, 0, "0 ns"),
        (units.duration, 999, "999 ns"),
        (units.duration, 9_996, "10.0 us"),
        (units.duration, 999_600, "1.00 ms"),
        (units.duration, 61e9, "61.0 s"),
        (units.duration, 119.7e9, "2m 00s"),
        (units.duration, 12_000e9, "3h 20m"),
        (units.duration, 187_200e9, "2d 04h"),
        (units.duration, -1_500, "-1.50 us"),
        (units.size, 80_000, "78.1 KiB"),
        (units.size, 3 << 30, "3.00 GiB"),
        (units.count, 800_000, "800,000"),
        (units.compact, 4_200_000, "4.20M"),
        (units.rate, 0, "0"),
        (units.rate, 0.01, "<0.1"),
        (units.rate, 2.5, "2.5"),
        (units.percent, 0.61, "61.0%"),
        (units.percent, 1e-9, "<0.1%"),
        (units.ranges, [0, *range(2, 64)], "0, 2-63"),
        (units.ranges, range(0, 20, 2), "0, 2, 4, 6, 8, 10, 12, 14 and 2 more"),
    ],
)
def test_spelling(spell, value, text):
    assert spell(value) == text


@pytest.mark.parametrize("spell", [units.duration, units.size, units.count, units.compact, units.rate, units.percent])
def test_unknown_is_a_dash(spell):
    assert spell(None) == "-"
