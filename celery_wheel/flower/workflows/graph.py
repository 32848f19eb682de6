"""Where a workflow's steps are drawn: left to right, each in the column after the last that it needs.

All boxes stand on one grid, so the gap between two rows is free in every column, and long edges run along it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import mean
from typing import Any, NamedTuple

BOX_WIDTH, LINE_HEIGHT = 190, 18
_LETTERS_A_LINE = 20
_GAP_X, _GAP_Y = 56, 28
# Long edges that begin in different columns run so far apart within a gap.
_TRACKS, _TRACK_WIDTH = 5, 4
_WHEN_NOTES = {"failed": "on failure", "always": "always"}


class StepBox(NamedTuple):
    """The top left corner of a step's box, and the lines of its whole name."""

    x: int
    y: int
    lines: list[str]
    # What sets it apart from a plain step, in a word or two.
    note: str


class Layout(NamedTuple):
    """A drawn workflow. Its edges are SVG paths."""

    boxes: dict[str, StepBox]
    edges: list[str]
    width: int
    height: int
    box_height: int
    # The edges into steps that run also, or only, after a failure.
    handler_edges: list[str]
    box_width: int = BOX_WIDTH
    line_height: int = LINE_HEIGHT


def lay_out(
    needs: Mapping[str, Sequence[str]], keywords: Mapping[str, Mapping[str, Any]] | None = None
) -> Layout:
    """Place the steps, each of which must come after those that it needs. `keywords` has their `map` and `when`."""
    notes = {step: _note(its) for step, its in (keywords or {}).items()}
    handlers = {step for step, its in (keywords or {}).items() if its.get("when") in _WHEN_NOTES}
    depths: dict[str, int] = {}
    columns = defaultdict(list)
    for step, earlier in needs.items():
        depths[step] = max((depths[one] + 1 for one in earlier), default=0)
        columns[depths[step]].append(step)
    lines = {
        step: [step[at : at + _LETTERS_A_LINE] for at in range(0, len(step), _LETTERS_A_LINE)]
        for step in needs
    }
    # With a line for the caption, and one for the margins.
    height = (max(map(len, lines.values())) + 2) * LINE_HEIGHT
    rows, boxes = max(map(len, columns.values())), dict[str, StepBox]()
    for depth, steps in sorted(columns.items()):
        # Level with what it needs, so that few edges cross.
        steps.sort(key=lambda step: mean([boxes[one].y for one in needs[step]] or [0]))
        for row, step in enumerate(steps, (rows - len(steps)) // 2):
            boxes[step] = StepBox(
                depth * (BOX_WIDTH + _GAP_X), row * (height + _GAP_Y), lines[step], notes.get(step, "")
            )
    edges: dict[bool, list[str]] = {False: [], True: []}
    for step, earlier in needs.items():
        edges[step in handlers] += (_edge(boxes[one], boxes[step], height) for one in earlier)
    width = len(columns) * (BOX_WIDTH + _GAP_X) - _GAP_X
    return Layout(boxes, edges[False], width, rows * (height + _GAP_Y), height, edges[True])


def _note(keywords: Mapping[str, Any]) -> str:
    words = ("for each" if keywords.get("map") else None, _WHEN_NOTES.get(keywords.get("when", "")))
    return ", ".join(filter(None, words))


def _edge(start: StepBox, end: StepBox, height: int) -> str:
    """Draw an edge. One that passes over a column runs along the gap below its start."""
    x, y, end_y = start.x + BOX_WIDTH, start.y + height // 2, end.y + height // 2
    path, bend = f"M{x} {y}", _GAP_X // 2
    if end.x - x > _GAP_X:
        track = start.x // (BOX_WIDTH + _GAP_X) % _TRACKS - _TRACKS // 2
        y_below = start.y + height + _GAP_Y // 2 - track * _TRACK_WIDTH
        path += f"C{x + bend} {y} {x + bend} {y_below} {x + _GAP_X} {y_below}H{end.x - _GAP_X}"
        y = y_below
    return f"{path}C{end.x - bend} {y} {end.x - bend} {end_y} {end.x} {end_y}"
