"""The shapes of the bar charts. They are in percent, so that a chart fits any width and its text keeps its size."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from celery_wheel.flower.view import lateness_text
from celery_wheel.monitor.overview import Period


class Column(NamedTuple):
    period: Period
    left: float
    # The bar behind, and the one in front of it.
    heights: tuple[float, float]
    tip: str


class Chart(NamedTuple):
    columns: list[Column]
    width: float
    # The labels of the top and the middle of the scale. Empty if there is nothing to draw.
    ticks: list[str]


def lateness(periods: Sequence[Period]) -> Chart:
    values = [(one.p99_lateness_s or 0, one.median_lateness_s or 0) for one in periods]
    tips = [f"p99 {lateness_text(p99)}, median {lateness_text(median)}" for p99, median in values]
    return _chart(periods, values, tips, lateness_text, units=(3600, 60))


def firings(periods: Sequence[Period]) -> Chart:
    values = [((one.sent + one.missed) * 60 / one.length_s, one.sent * 60 / one.length_s) for one in periods]
    tips = [f"{one.sent:,} sent, {one.missed:,} missed" for one in periods]
    return _chart(periods, values, tips, lambda rate: f"{rate:,.0f}" if rate >= 10 else f"{rate:g}")


def _chart(
    periods: Sequence[Period],
    values: Sequence[tuple[float, float]],
    tips: Sequence[str],
    label: Callable[[float], str],
    units: Sequence[float] = (),
) -> Chart:
    highest, step = max(map(max, values)), 100 / len(periods)
    unit = next((unit for unit in units if unit <= highest), 1)
    top = _round_up(highest / unit) * unit if highest else 1
    columns = [
        Column(period, round(index * step, 2), (_height(back / top), _height(front / top)), tip)
        for index, (period, (back, front), tip) in enumerate(zip(periods, values, tips, strict=True))
    ]
    return Chart(columns, round(step * 0.8, 2), [label(top), label(top / 2)] if highest else [])


def _height(share: float) -> float:
    """What is not zero stays visible."""
    return round(max(share * 100, 1), 2) if share else 0


def _round_up(value: float) -> float:
    power = 10.0 ** math.floor(math.log10(value))
    return next(power * factor for factor in (1, 2, 4, 6, 8, 10, 20) if power * factor >= value)
