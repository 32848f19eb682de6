"""Figures as a Markdown table, as JSON and as a chart."""

import itertools
import json
import textwrap
from dataclasses import asdict

from benchmarks.harness.figures import OURS, AtLeast


def table(figures):
    rows = [("Work", OURS, "Peer", "Peer's", "Ratio", "Target", "Note")]
    for figure in figures:
        peers = [(name, figure.show(value), figure.ratio(name)) for name, value in figure.peers.items()]
        first, *others = peers or [("", "", "")]
        rows.append((figure.work, figure.show(figure.ours), *first, figure.target, figure.note))
        rows.extend(("", "", *other, "", "") for other in others)
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = []
    for heading, *cells in columns:
        width = max(map(len, [heading, *cells]))
        padded.append([cell.ljust(width) for cell in [heading, "-" * width, *cells]])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))


def save_json(path, figures, **context):
    rows = [
        asdict(figure) | {"cut_off": [name for name, value in _values(figure) if isinstance(value, AtLeast)]}
        for figure in figures
    ]
    path.write_text(json.dumps({**context, "figures": rows}, indent=2) + "\n")


def save_chart(path, title, figures):
    """One panel of bars for each unit, on a logarithmic scale where the values lie far apart."""
    from matplotlib.figure import Figure as Canvas

    panels = {}
    for figure in figures:
        panels.setdefault((figure.unit, figure.better), []).append(figure)
    heights = [sum(len(figure.peers) + 2 for figure in panel) + 1 for panel in panels.values()]
    canvas = Canvas(figsize=(9, 0.8 + 0.2 * sum(heights) + 0.5 * len(panels)), layout="constrained")
    canvas.suptitle(textwrap.fill(title, 90))
    grid = canvas.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, panel in zip(grid.flat, panels.values(), strict=True):
        _draw(axes, panel)
    canvas.savefig(path, metadata={"Date": None})


def _draw(axes, figures):
    rows = itertools.count()
    middles = []
    for figure in figures:
        for name, value in _values(figure):
            row = next(rows)
            color = "#1f6fb5" if name == OURS else "#b4b9bf"
            bars = axes.barh(row, value, color=color, hatch="//" if isinstance(value, AtLeast) else None)
            axes.bar_label(bars, [f"{figure.show(value)}  {name if figure.peers else ''}"], padding=4, size=8)
        middles.append(row - len(figure.peers) / 2)
        next(rows)
    values = [value for figure in figures for _, value in _values(figure)]
    logarithmic = min(values) > 0 and max(values) > 30 * min(values)
    if logarithmic:
        axes.set_xscale("log")
        axes.set_xlim(min(values) / 3, max(values) * (max(values) / min(values) * 3) ** 0.4)
    else:
        axes.set_xlim(min(0, *values), max(0, *values) * 1.4 or 1)
    axes.set_yticks(middles, [textwrap.fill(figure.work, 45) for figure in figures], size=8)
    axes.set_ylim(row + 1, -1)
    scale = ", logarithmic scale" if logarithmic else ""
    axes.set_xlabel(f"{figures[0].unit} ({figures[0].better} is better{scale})".strip(), size=9)
    axes.spines[["top", "right"]].set_visible(False)


def _values(figure):
    return [(OURS, figure.ours), *figure.peers.items()]
