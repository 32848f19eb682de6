"""`celery wheel status`."""

from typing import Any

import click

from celery_wheel.base.durations import rough_duration
from celery_wheel.base.wording import show_count
from celery_wheel.cli.given import current_wheel, json_option
from celery_wheel.cli.output import print_json, print_line, print_table
from celery_wheel.holds.rules import Target
from celery_wheel.monitor.rules.concerns import MOST_COUNTED
from celery_wheel.monitor.status import read_status


@click.command()
@click.option("--next", "limit", type=click.IntRange(1, 1000), default=10, help="How many next runs to show.")
@json_option
def status(limit: int, as_json: bool) -> None:
    """Show what needs attention, holds, the nodes, the leader, partitions, pools and the next runs."""
    report = read_status(current_wheel().context, limit)
    if as_json:
        print_json(report)
        return
    for concern in report["concerns"]:
        print_line(concern["text"], "red" if concern["severity"] == "critical" else "yellow")
    if not report["concerns"]:
        print_line("All is well.")
    if holds := report["holds"]:
        first = Target(holds[0]["kind"], holds[0]["name"])
        more = f", and {show_count(len(holds) - 1, 'more hold')}" if holds[1:] else ""
        print_line(f"Holding {first}{more}. See `celery wheel holds list`.", "yellow")
    if report["nodes"]:
        print_line("")
        _print_nodes(report)
    print_line("")
    print_line(f"Schedules: {_counts(report['schedules'])}")
    print_line(f"Unfinished or failed runs: {_counts(report['runs'])}")
    print_line(f"Workers: {report['workers'] or 'none'}")
    if report["pools"]:
        print_line("")
        print_table(
            ["pool", "queue", "workers", "busy slots", "queued", "wait"], map(_pool_row, report["pools"])
        )
    if report["next"]:
        print_line("")
        rows = [[one["at"], one["schedule"] or one["run_id"], one["task"]] for one in report["next"]]
        print_table(["next", "schedule or run", "task"], rows)


def _print_nodes(report: dict[str, Any]) -> None:
    print_table(
        ["node", "role", "partitions", "fires/s", "p99 late", "cpu", "memory", "started"],
        [
            [
                *(node["id"], node["role"], node["partitions"], f"{node['firings_per_s']:.1f}"),
                rough_duration(node["p99_lateness_s"]) if node["firings_per_s"] else None,
                *(f"{node['cpu']:.0%}", f"{node['rss_bytes'] / 1e6:.0f} MB", node["started_at"]),
            ]
            for node in report["nodes"]
        ],
    )


def _pool_row(pool: dict[str, Any]) -> list[object]:
    workers = (
        f"{pool['workers']} ({pool['overloaded']} overloaded)" if pool["overloaded"] else pool["workers"]
    )
    wait = None if pool["wait_s"] is None else rough_duration(pool["wait_s"])
    return [pool["name"], pool["queue"], workers, f"{pool['busy']} of {pool['slots']}", pool["depth"], wait]


def _counts(by_state: dict[str, int]) -> str:
    shown = (f"{show_count(count, most=MOST_COUNTED)} {state}" for state, count in by_state.items() if count)
    return ", ".join(shown) or "none"
