"""Creating 100,000 schedules with `put_many` and with `apply`, against saving the peers' entries."""

import time

from benchmarks.scheduling.contenders import DjangoBeat, RedBeat, Variant, Wheel
from benchmarks.scheduling.workloads import Dormant
from celery_wheel.contrib.files import FORMATS


def run(bench):
    count = bench.size(100_000, quick=200)
    # A peer saves entries one at a time, so fewer show its rate.
    peers = {
        RedBeat.name: rate(RedBeat(bench, Variant()), "in_redbeat", count // 10),
        DjangoBeat.name: rate(DjangoBeat(bench, Variant()), "in_django_by_save", count // 100),
    }
    details = {"peers": peers, "better": "higher", "target": "10x"}
    for database in bench.cases({kind: kind for kind in ("postgresql", "sqlite", "mariadb")}):
        wheel = Wheel(bench, Variant(database=database))
        bench.record(
            f"`put_many` of {count:,}, {database}", rate(wheel, "in_wheel", count), "a second", **details
        )

    for format in FORMATS:
        path = wheel.project.folder / f"schedules.{format}"
        bench.record(f"`export` of {count:,} as {format}", command_s(wheel, "export", path), "s")
        empty = Wheel(bench, Variant())
        command_s(empty, "schedules", "list")
        took_s = command_s(empty, "apply", path)
        bench.record(
            f"`apply` of {count:,} from {format}", count / took_s, "a second", note="with start-up", **details
        )
    bench.record(f"`apply` of {count:,} that are unchanged", command_s(empty, "apply", path), "s")


def rate(contender, store_with, count):
    """The entries are made, and the tables too, before the clock starts."""
    source = f"""
        storing.{store_with}(app, (one | {{"name": "first"}} for one in workloads.Dormant(1).entries()))
        entries = list(workloads.{Dormant(count)!r}.entries())
        began_s = time.monotonic()
        storing.{store_with}(app, iter(entries))
        print(time.monotonic() - began_s)
    """
    return count / float(contender.project.python(source, timeout=600).stdout)


def command_s(wheel, *arguments):
    began_s = time.monotonic()
    wheel.project.run("wheel", *arguments, timeout=600)
    return time.monotonic() - began_s
