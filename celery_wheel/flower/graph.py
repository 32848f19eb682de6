"""Where a workflow's steps are drawn: left to right, each in the column after the last that it needs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import mean
from typing import NamedTuple

BOX_WIDTH, BOX_HEIGHT = 170, 52
_GAP_X, _GAP_Y = 56, 20


class Layout(NamedTuple):
    # The top left corner of each step's box.
    boxes: dict[str, tuple[int, int]]
    # SVG paths.
    edges: list[str]
    width: int
    height: int
    box: tuple[int, int] = (BOX_WIDTH, BOX_HEIGHT)


def lay_out(needs: Mapping[str, Sequence[str]]) -> Layout:
    """Each step must come after those that it needs."""
    depths: dict[str, int] = {}
    columns = defaultdict(list)
    for step, earlier in needs.items():
        depths[step] = max((depths[one] + 1 for one in earlier), default=0)
        columns[depths[step]].append(step)
    rows, boxes = max(map(len, columns.values())), dict[str, tuple[int, int]]()
    for depth, steps in sorted(columns.items()):
        # Level with what it needs, so that few edges cross.
        steps.sort(key=lambda step: mean([boxes[one][1] for one in needs[step]] or [0]))
        for row, step in enumerate(steps):
            top = (2 * row + rows - len(steps)) * (BOX_HEIGHT + _GAP_Y) // 2
            boxes[step] = (depth * (BOX_WIDTH + _GAP_X), top)
    edges = [_edge(boxes[one], boxes[step]) for step, earlier in needs.items() for one in earlier]
    return Layout(
        boxes, edges, len(columns) * (BOX_WIDTH + _GAP_X) - _GAP_X, rows * (BOX_HEIGHT + _GAP_Y) - _GAP_Y
    )


def _edge(start: tuple[int, int], end: tuple[int, int]) -> str:
    """One that passes over a column runs along the gap below its start, and not behind a box in line with it."""
    x, y, end_x, end_y = start[0] + BOX_WIDTH, start[1] + BOX_HEIGHT // 2, end[0], end[1] + BOX_HEIGHT // 2
    path, bend = f"M{x} {y}", _GAP_X // 2
    if end_x - x > _GAP_X:
        y_below = y + (BOX_HEIGHT + _GAP_Y) // 2
        path += f"C{x + bend} {y} {x + bend} {y_below} {x + _GAP_X} {y_below}H{end_x - _GAP_X}"
        y = y_below
    return f"{path}C{end_x - bend} {y} {end_x - bend} {end_y} {end_x} {end_y}"
