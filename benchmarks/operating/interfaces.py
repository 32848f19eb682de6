"""Every feature through the API, the CLI, REST and the pages, and the worker, on each database and broker."""

import itertools
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

from click.testing import CliRunner

from benchmarks.scheduling.contenders import Variant
from benchmarks.scheduling.delaying import Site
from benchmarks.scheduling.features import features
from benchmarks.scheduling.stocked import StockedSite, took_ms, typical_ms
from benchmarks.workers import tracked
from benchmarks.workflows import workflows
from celery_wheel import cli
from tests.support import wait_for

DATABASES = {"SQLite": "sqlite", "MariaDB": "mariadb", "PostgreSQL": "postgresql"}
BROKERS = {"Redis": "redis", "RabbitMQ": "rabbitmq"}


def run(bench):
    # So many each of schedules, waiting delays, finished runs and finished workflow runs.
    few, many = 1000, bench.size(100_000, quick=2000)
    setups = {
        f"{label} {count:,}": (Variant(database=database), count)
        for label, database in DATABASES.items()
        for count in (few, many)
    }
    # Each differs in one thing from the small store on MariaDB.
    setups["RabbitMQ"] = Variant(broker="rabbitmq"), few
    setups["10 KB arguments"] = Variant(argument_bytes=10_000), few
    setups["5 ms away"] = Variant(latency_s=0.005), few
    grids = {title: bench.grid(title, "ms") for title in INTERFACES}
    processes = bench.grid("CLI, the whole process", "ms")
    for label, (variant, count) in bench.cases(setups).items():
        print(f"  {label}", flush=True)
        with bench.trial():
            site = StockedSite(bench, variant)
            site.fill(schedules=count, delays=count, runs=count, workflow_runs=count)
            for (title, feature), times_ms in time_features(site, bench.size(6, quick=2)).items():
                grids[title].put(feature, label, typical_ms(times_ms))
            for command in ("status", "check"):
                processes.put(command, label, took_ms(partial(site.project.run, "wheel", command)))
    time_workers(bench)


def by_api(site, ways):
    return ways.api


def by_command(site, ways):
    """In this process, since starting Python and Celery would hide all else."""

    def invoke():
        done = CliRunner().invoke(cli.wheel, ways.command, obj=SimpleNamespace(app=site.app))
        assert done.exit_code == 0, f"{ways.command}: {done.output or done.exception!r}"

    return ways.command and invoke


def by_route(site, ways):
    method, _, path = (ways.route or "").partition(" ")
    return ways.route and partial(site.visit, f"/api/wheel{path}", method, ways.body)


def by_page(site, ways):
    return ways.page is not None and partial(site.visit, f"/wheel{ways.page}")


INTERFACES = {"API": by_api, "CLI, once started": by_command, "REST": by_route, "Pages": by_page}


def time_features(site, repeats):
    times_ms = defaultdict(list)
    for turn, (title, call_of) in enumerate(list(INTERFACES.items()) * repeats):
        for feature, ways in features(site, turn).items():
            if call := call_of(site, ways):
                times_ms[title, feature].append(took_ms(call))
    return times_ms


def time_workers(bench):
    grid = bench.grid("A worker with 2 processes", "a second", better="higher")
    count = bench.size(1500, quick=60)
    cases = {
        f"worker, {store}, {broker}": (store, broker)
        for broker, store in itertools.product(BROKERS, ["plain", *DATABASES])
    }
    for label, (store, broker) in bench.cases(cases).items():
        print(f"  {label}", flush=True)
        with bench.trial():
            if store == "plain":
                rate = tracked.measure(Site(bench, "sqlite", BROKERS[broker]), count, tracked=False)
                for work in ("tracked tasks", "workflow steps"):
                    grid.put(f"{work}, {broker}", "plain worker", rate)
            else:
                site = Site(bench, DATABASES[store], BROKERS[broker])
                grid.put(f"tracked tasks, {broker}", store, tracked.measure(site, count, tracked=True))
                grid.put(f"workflow steps, {broker}", store, steps_a_second(site.wheel, count // 6))


def steps_a_second(wheel, count):
    """So many runs of three steps in a line, all begun at once. A node and a worker must be running."""
    wheel.workflows.put("line", workflows.line_of("empty", 3))
    workflows.open_runs(wheel, "line", count)
    wait_for(lambda: not wheel.workflows.list_runs(state="running", limit=1), timeout=120, interval=0.25)
    done = wheel.workflows.list_runs(state="succeeded", limit=count)
    assert len(done) == count
    began_at = min(step.started_at for run in done for step in run.steps.values())
    return 3 * count / (max(run.finished_at for run in done) - began_at).total_seconds()
