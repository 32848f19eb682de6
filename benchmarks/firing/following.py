"""100,000 rows of django-celery-beat, ten of them saved each second: how late the others fire."""

import sys
import time
from collections import defaultdict
from datetime import datetime
from functools import partial

from benchmarks.harness import AtLeast, percentile
from benchmarks.operating.managing import client_of
from benchmarks.scheduling.arrivals import Arrivals
from benchmarks.scheduling.contenders import DjangoBeat, Variant, Wheel
from benchmarks.scheduling.workloads import Dormant
from tests.support import wait_for

PERIOD_S = 5
FREQUENT = """
from django.utils.timezone import now
from django_celery_beat.models import IntervalSchedule, PeriodicTask

interval, step = IntervalSchedule.objects.create(every={period_s}, period="seconds"), {period_s} / {count}
PeriodicTask.objects.bulk_create(
    PeriodicTask(name=f"often-{{n}}", task="noop", args=f"[{{n}}]", interval=interval,
                 last_run_at=now() - datetime.timedelta(seconds=n * step))
    for n in range({count})
)
"""
EDITOR = """
import itertools, random
from proj import *
from django_celery_beat.models import PeriodicTask

began_s = time.time()
for number in itertools.count():
    time.sleep(max(0, began_s + number / 10 - time.time()))
    row = PeriodicTask.objects.get(name=f"dormant-{{random.randrange({count})}}")
    row.args = f"[-{{number + 1}}]"
    row.save()
    record("edited", name=row.name, number=number)
"""


class Following(Wheel):
    store_with = DjangoBeat.store_with

    def _configure(self):
        super()._configure()
        self.set_up_django()
        self.settings["wheel_follow"] = "django-celery-beat"


def run(bench):
    count, frequent, duration_s = bench.size((100_000, 1000, 15), quick=(200, 20, 7))
    lateness_ms = {}
    for kind in (Following, DjangoBeat):
        with bench.trial():
            contender = kind(bench, Variant())
            contender.store(Dormant(count))
            contender.project.python(FREQUENT.format(period_s=PERIOD_S, count=frequent))
            contender.start()
            if kind is Following:
                wait_until_followed(bench, contender, count)
            contender.project.spawn(sys.executable, "-c", EDITOR.format(count=count))
            contender.project.wait_for_journal("edited")
            if kind is Following:
                holds_ms = [take_hold_ms(contender) for _ in range(bench.size(7, quick=1))]
                bench.record(
                    "from a save until it is stored here: worst", max(holds_ms), "ms", target="1,000 ms"
                )
            lateness_ms[kind] = measure(contender, frequent, duration_s)
    for label, percent, target in (("median", 50, ""), ("p99", 99, "10 ms")):
        ours, theirs = (percentile(lateness_ms[kind], percent) for kind in (Following, DjangoBeat))
        work = f"{count:,} rows, ten saves a second: {label} lateness of the others"
        bench.record(work, ours, "ms", peers={DjangoBeat.name: theirs}, target=target)


def wait_until_followed(bench, contender, count):
    began_s, schedules = time.time(), client_of(contender)
    for name in (f"dormant-{count - 1}", f"dormant-{count // 2}", "dormant-0", "often-0"):
        wait_for(partial(schedules.get, name), 600, ignore=LookupError, interval=0.5)
    bench.record(f"reading {count:,} rows for the first time", time.time() - began_s, "s")


def take_hold_ms(contender):
    edit, schedules = contender.project.journal("edited")[-1], client_of(contender)
    wait_for(lambda: schedules.get(edit["name"]).args[0] <= -edit["number"] - 1, interval=0.02)
    return (time.time() - edit["at"]) * 1000


def measure(contender, count, duration_s):
    """The lateness of the frequent entries' firings. django-celery-beat counts an interval from the last sending."""
    with Arrivals(contender.broker_url) as arrivals:
        began_s = time.time()
        arrivals.watch(began_s + duration_s)
        contender.kill()
        messages = arrivals.messages()
    lateness_ms, times_s = [], defaultdict(list)
    for (headers, args), arrived_s in zip(messages, arrivals.times_s, strict=False):
        if arrived_s > arrivals.times_s[0] and headers["periodic_task_name"].startswith("often"):
            earlier_s = times_s[args[0]]
            if due := headers.get("wheel_due_at"):
                lateness_ms.append(
                    (arrived_s - datetime.fromisoformat(due.replace("Z", "+00:00")).timestamp()) * 1000
                )
            elif earlier_s:
                lateness_ms.append((arrived_s - earlier_s[-1] - PERIOD_S) * 1000)
            earlier_s.append(arrived_s)
    # An entry whose next firing never came is at least so late.
    overdue_s = (began_s + duration_s - PERIOD_S - max(times_s[n], default=began_s) for n in range(count))
    return lateness_ms + [AtLeast(late_s * 1000) for late_s in overdue_s if late_s > 0.1]
