"""Figures as Markdown tables and as JSON."""

import json
from dataclasses import asdict

from benchmarks.harness.figures import OURS, AtLeast, Median


def tables(figures, grids):
    return "\n\n".join([*([_of_figures(figures)] if figures else []), *map(_of_grid, grids)])


def _of_grid(grid):
    rows = ((row, *grid.texts(row)) for row in grid.rows)
    return _markdown([(f"{grid.title}, {grid.unit}", *grid.columns), *rows])


def _of_figures(figures):
    rows = [("Work", OURS, "Peer", "Peer's", "Ratio", "Target", "Note")]
    for figure in figures:
        peers = [(name, figure.show(value), figure.ratio(name)) for name, value in figure.peers.items()]
        first, *others = peers or [("", "", "")]
        rows.append((figure.work, figure.show(figure.ours), *first, figure.target, figure.note))
        rows.extend(("", "", *other, "", "") for other in others)
    return _markdown(rows)


def _markdown(rows):
    """The first row is the headings. An empty column is left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = []
    for heading, *cells in columns:
        width = max(map(len, [heading, *cells]))
        padded.append([cell.ljust(width) for cell in [heading, "-" * width, *cells]])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))


def save_json(path, figures, grids, **context):
    rows = [
        asdict(figure)
        | {"cut_off": [name for name, value in figure.values if isinstance(value, AtLeast)]}
        | {"spread": {name: value.spread for name, value in figure.values if isinstance(value, Median)}}
        for figure in figures
    ]
    path.write_text(
        json.dumps({**context, "figures": rows, "grids": list(map(asdict, grids))}, indent=2) + "\n"
    )
