"""The arithmetic behind the figures that we publish."""

import pytest

from benchmarks.harness.figures import AtLeast, Figure, medians_of, percentile


@pytest.mark.parametrize(
    ("ours", "theirs", "better", "ratio"),
    [
        (2, 100, "lower", "50x"),
        (2, 100, "higher", "0.02x"),
        (2, AtLeast(100), "lower", "> 50x"),
        (AtLeast(100), 50, "lower", "< 0.5x"),
        (AtLeast(100), 50, "higher", "> 2x"),
        (AtLeast(2), AtLeast(100), "lower", ""),
        (0, 100, "lower", ""),
    ],
)
def test_a_ratio_claims_no_more_than_was_measured(ours, theirs, better, ratio):
    assert Figure("work", ours, "ms", {"peer": theirs}, better).ratio("peer") == ratio


def test_a_percentile_is_one_of_the_values():
    assert [percentile(range(200, 0, -1), percent) for percent in (0, 50, 99, 100)] == [1, 100, 198, 200]


def test_repeats_become_a_median_with_its_spread_unless_one_was_cut_off():
    repeats = [
        Figure("work", ours, "ms", {"peer": theirs})
        for ours, theirs in ((9, 50), (2, AtLeast(80)), (4, AtLeast(80)))
    ]
    (figure,) = medians_of(repeats)
    assert (figure.show(figure.ours), figure.ratio("peer")) == ("4 ms (2 to 9)", "> 20x")
