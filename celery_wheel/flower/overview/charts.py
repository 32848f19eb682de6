"""The shapes of the bar charts. They are in percent, so that a chart fits any width and its text keeps its size."""

import math
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from celery_wheel.flower.web.view import lateness_text
from celery_wheel.monitor.overview import Period

# The lateness at the foot of its chart, and those at which a line may be drawn.
_LEAST_LATENESS_S = 0.0001
_LATENESS_TICKS_S = (0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 86_400)


class Column(NamedTuple):
    """The bars of one period."""

    period: Period
    left: float
    # The bar behind, and the one in front of it.
    heights: tuple[float, float]
    tip: str


class Chart(NamedTuple):
    """A chart, which has no ticks if there is nothing to draw."""

    columns: list[Column]
    width: float
    # The height of each line of the scale, by its label.
    ticks: dict[str, float]
    summary: str


def lateness(periods: Sequence[Period]) -> Chart:
    """Chart lateness on a logarithmic scale, so that one spike does not flatten the rest."""
    values = [(one.p99_lateness_s or 0, one.median_lateness_s or 0) for one in periods]
    tips = [f"p99 {lateness_text(p99)}, median {lateness_text(middle)}" for p99, middle in values]
    worst_s, sent = max(map(max, values)), sum(one.sent for one in periods)
    top_s = next((tick_s for tick_s in _LATENESS_TICKS_S if tick_s >= worst_s), worst_s)

    def share(late_s: float) -> float:
        return math.log(max(late_s / _LEAST_LATENESS_S, 1)) / math.log(top_s / _LEAST_LATENESS_S)

    ticks = {lateness_text(tick_s): tick_s for tick_s in _LATENESS_TICKS_S if sent and tick_s <= top_s}
    typical_s = median([one.median_lateness_s or 0 for one in periods if one.sent] or [0])
    summary = f"Typically {lateness_text(typical_s)} late, and {lateness_text(worst_s)} at the worst p99."
    return _chart(periods, values, tips, share, ticks, summary)


def firings(periods: Sequence[Period]) -> Chart:
    """Chart how many runs were sent and missed, as rates a minute."""
    values = [((one.sent + one.missed) * 60 / one.length_s, one.sent * 60 / one.length_s) for one in periods]
    tips = [f"{one.sent:,} sent, {one.missed:,} missed" for one in periods]
    top = _round_up(highest) if (highest := max(map(max, values))) else 0
    ticks = {f"{rate:,.0f}" if rate >= 10 else f"{rate:g}": rate for rate in (top / 2, top) if rate}
    summary = f"{sum(one.sent for one in periods):,} sent, and {sum(one.missed for one in periods):,} missed."
    return _chart(periods, values, tips, lambda rate: rate / top, ticks, summary)


def _chart(
    periods: Sequence[Period],
    values: Sequence[tuple[float, float]],
    tips: Sequence[str],
    share: Callable[[float], float],
    ticks: dict[str, float],
    summary: str,
) -> Chart:
    def height(value: float) -> float:
        # What is not zero stays visible.
        return round(max(share(value) * 100, 1), 2) if value else 0

    step = 100 / len(periods)
    columns = [
        Column(period, round(index * step, 2), (height(back), height(front)), tip)
        for index, (period, (back, front), tip) in enumerate(zip(periods, values, tips, strict=True))
    ]
    return Chart(columns, round(step * 0.8, 2), {label: height(at) for label, at in ticks.items()}, summary)


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(power * factor for factor in (1, 2, 4, 6, 8, 10, 20) if power * factor >= value)
