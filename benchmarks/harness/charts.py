"""Figures as a chart."""

import itertools
import textwrap
from functools import partial

from benchmarks.harness.figures import OURS, AtLeast

_DARKEST = 30


def save(path, title, figures, grids):
    """A panel of bars for each unit, and a shaded table for each grid."""
    from matplotlib.figure import Figure as Canvas

    by_unit = {}
    for figure in figures:
        by_unit.setdefault((figure.unit, figure.better), []).append(figure)
    by_unit = {unit: some for unit, some in by_unit.items() if _compare(some)} or by_unit
    drawings = [partial(_draw_bars, figures=some) for some in by_unit.values()]
    heights = [sum(len(figure.peers) + 2 for figure in some) + 1 for some in by_unit.values()]
    drawings += [partial(_draw_grid, grid=grid) for grid in grids]
    heights += [len(grid.rows) for grid in grids]
    height_in = 0.8 + 0.2 * sum(heights) + 0.5 * len(by_unit) + len(grids)
    canvas = Canvas(figsize=(9, height_in), layout="constrained")
    canvas.suptitle(_wrapped(title, 90))
    panels = canvas.subplots(len(heights), squeeze=False, height_ratios=heights)
    for draw, axes in zip(drawings, panels.flat, strict=True):
        draw(axes)
    canvas.savefig(path, metadata={"Date": None})


def _compare(figures):
    """A lone bar, or a row of zeros, shows nothing that the table does not."""
    values = [value for figure in figures for _, value in figure.values]
    return len(values) > 1 and any(values)


def _wrapped(text, width):
    return textwrap.fill(text.replace("`", ""), width)


def _draw_grid(axes, grid):
    shortfalls = [grid.shortfalls(row) for row in grid.rows]
    axes.imshow(shortfalls, cmap="Oranges", norm="log", vmin=1, vmax=_DARKEST, aspect="auto", alpha=0.7)
    for y, row in enumerate(grid.rows):
        for x, text in enumerate(grid.texts(row)):
            axes.text(x, y, text, ha="center", va="center", size=8)
    axes.set_title(f"{grid.title}: {grid.unit} (darker is further from the row's best)", size=9)
    axes.set_xticks(range(len(grid.columns)), [_wrapped(name, 11) for name in grid.columns], size=8)
    axes.set_yticks(range(len(grid.rows)), grid.rows, size=8)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)


def _draw_bars(axes, figures):
    """On a logarithmic scale where the values lie far apart."""
    rows = itertools.count()
    middles = []
    for figure in figures:
        for name, value in figure.values:
            row = next(rows)
            color = "#1f6fb5" if name == OURS else "#b4b9bf"
            bars = axes.barh(row, value, color=color, hatch="//" if isinstance(value, AtLeast) else None)
            axes.bar_label(bars, [f"{figure.show(value)}  {name if figure.peers else ''}"], padding=4, size=8)
        middles.append(row - len(figure.peers) / 2)
        next(rows)
    values = [value for figure in figures for _, value in figure.values]
    logarithmic = min(values) > 0 and max(values) > 30 * min(values)
    if logarithmic:
        axes.set_xscale("log")
        axes.set_xlim(min(values) / 3, max(values) * (max(values) / min(values) * 3) ** 0.4)
    else:
        axes.set_xlim(min(0, *values), max(0, *values) * 1.4 or 1)
    axes.set_yticks(middles, [_wrapped(figure.work, 45) for figure in figures], size=8)
    axes.set_ylim(row + 1, -1)
    scale = ", logarithmic scale" if logarithmic else ""
    axes.set_xlabel(f"{figures[0].unit} ({figures[0].better} is better{scale})".strip(), size=9)
    axes.spines[["top", "right"]].set_visible(False)
