"""One call or command among 1,000,000 schedules, against the same among 1,000."""

import random
import time

from celery import Celery

from benchmarks.harness.turns import medians_by_turns
from benchmarks.operating.creating import command_s
from benchmarks.scheduling.contenders import Variant, Wheel
from benchmarks.scheduling.workloads import TASK, Dormant
from celery_wheel import Wheel as Client

CALLS = {
    "`get`": lambda schedules, name: schedules.get(name),
    "`put`": lambda schedules, name: schedules.put(name, TASK, "1d", args=[random.random()], external=True),
    "`pause`": lambda schedules, name: schedules.pause(name, str(random.random())),
    "`list`, a page of 50": lambda schedules, name: schedules.list(after=name, limit=50),
    "`list`, 50 paused": lambda schedules, name: schedules.list(state="paused", limit=50),
}
COMMANDS = {
    "`schedules show`": ("schedules", "show", "dormant-7"),
    "`schedules list --limit 100`": ("schedules", "list", "--limit=100"),
}


def run(bench):
    few, many = bench.size((1000, 1_000_000), quick=(100, 1000))
    wheels = {count: Wheel(bench, Variant()) for count in (few, many)}
    for count, wheel in wheels.items():
        wheel.store(Dormant(count))
    clients = {count: client_of(wheel) for count, wheel in wheels.items()}

    def compare(work, seconds_among, repeats):
        few_ms, many_ms = (took_s * 1000 for took_s in medians_by_turns(seconds_among, (few, many), repeats))
        bench.record(f"{work} among {many:,}", many_ms, "ms", peers={f"among {few:,}": few_ms}, target="0.5x")

    for work, call in CALLS.items():
        compare(work, lambda count, call=call: call_s(call, clients[count], count), bench.size(300, quick=5))
    for work, arguments in COMMANDS.items():
        compare(
            work,
            lambda count, arguments=arguments: command_s(wheels[count], *arguments),
            bench.size(3, quick=1),
        )


def client_of(wheel):
    app = Celery("proj", set_as_current=False)
    app.conf.wheel_url = wheel.settings["wheel_url"]
    return Client(app).schedules


def call_s(call, schedules, count):
    name = f"dormant-{random.randrange(count)}"
    began_s = time.perf_counter()
    call(schedules, name)
    return time.perf_counter() - began_s
