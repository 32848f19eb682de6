"""What the overview, `status`, `check` and the metrics say needs a person."""

from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from celery_wheel import Wheel, cron
from celery_wheel.cli import wheel as command
from celery_wheel.cluster.rules.nodes import NodeStatus, StoredNode
from celery_wheel.cluster.rules.workers import StoredWorker, WorkerStatus
from celery_wheel.monitor.metrics import Metrics
from celery_wheel.monitor.rules.concerns import Backlog, Facts, Unstarted, concerns
from celery_wheel.pools.status import PoolState
from celery_wheel.store.schema import incidents
from celery_wheel.testing import Timeline
from tests.support.checking import problems
from tests.support.recording import make_app

LONG_AGO = datetime(2020, 1, 1, tzinfo=timezone.utc)


def node(partitions=256, **status):
    return [StoredNode("a", 0, 0, 0, 0, partitions, NodeStatus(**status))]


def worker(**status):
    return [StoredWorker("w", 0, 0, 0, WorkerStatus(queues=("celery",), **status))]


def pool(**changes):
    usual = {"workers": 1, "slots": 1, "busy": 1, "overloaded": 0, "depth": 0, "wait_s": 1}
    return [PoolState("bulk", "bulk", **usual | changes)]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, []),
        ({"nodes": []}, ["no_node"]),
        ({"nodes": node(200)}, ["unowned_partitions"]),
        ({"nodes": node(problem="It is stopping.")}, ["node_not_ready"]),
        ({"backlog": Backlog(1, 10_000, 90)}, ["unsent_schedules", "unsent_runs"]),
        ({"schedule_counts": {"flagged": 1}}, ["flagged_schedules"]),
        ({"workers": []}, ["no_worker"]),
        ({"workers": [], "has_tracking": False}, []),
        ({"pools": pool(workers=0), "unstarted": [Unstarted("bulk", 1, 999)]}, ["pool_without_worker"]),
        ({"pools": pool(depth=20)}, []),
        ({"pools": pool(depth=None)}, []),
        ({"pools": pool(depth=1, wait_s=None)}, []),
        ({"pools": pool(depth=0, wait_s=999)}, []),
        ({"pools": pool(depth=199)}, ["pool_jammed"]),
        ({"pools": pool(depth=2, wait_s=None)}, ["pool_jammed"]),
        ({"pools": pool(depth=1, wait_s=300)}, ["pool_jammed"]),
        ({"pools": pool(depth=2, busy=0, overloaded=1)}, ["pool_jammed"]),
        ({"unstarted": [Unstarted("mail", 1, 29), Unstarted("celery", 1, 299), Unstarted(None, 1, 299)]}, []),
        ({"unstarted": [Unstarted("mail", 1, 30)]}, ["queue_without_worker"]),
        ({"unstarted": [Unstarted("celery", 1, 300), Unstarted(None, 1, 300)]}, ["queue_slow"] * 2),
        (
            {"unstarted": [Unstarted("celery", 1, 30)], "workers": worker(state="draining")},
            ["queue_without_worker"],
        ),
    ],
)
def test_the_rule_names_what_is_wrong_and_nothing_else(change, expected):
    assert [one.kind for one in concerns(Facts(node(), worker())._replace(**change))] == expected


def test_a_queue_that_nobody_consumes_and_one_that_is_slow_are_named(wheel):
    wheel.show_a_worker(queues=("celery",))
    wheel.send(wheel.delay(wheel.echo), wheel.delay(wheel.echo), queue="mail")
    wheel.send(slow := wheel.delay(wheel.echo))
    wheel.wait(45)
    assert wheel.concern("queue_without_worker") == (
        "No worker consumes the queue 'mail'. It has 2 runs sent and not started, for up to 45s."
    )
    assert wheel.concern("queue_slow") is None
    wheel.wait("5m")
    assert (
        wheel.concern("queue_slow") == "The queue 'celery' has 1 run sent and not started, for up to 5m45s."
    )
    wheel.start(slow)
    assert wheel.concern("queue_slow") is None


def test_every_face_gives_the_same_verdict(local):
    local.send(local.delay(local.echo), queue="mail")
    local.work(local.delay(local.echo), "failed", takes=60)
    found = local.overview.concerns()
    assert [one.kind for one in found] == ["no_node", "no_worker", "queue_without_worker", "failed_runs"]

    status = CliRunner().invoke(command, ["status"], obj=SimpleNamespace(app=local.app)).output
    checked = "".join(problems(local.app).values())
    assert [one.text for one in found if one.text not in status or one.text not in checked] == []
    assert "All is well" not in status
    (family,) = [
        one for one in Metrics(local.context, patience_s=60).collect() if one.name.endswith("concerns")
    ]
    assert [one.labels["kind"] for one in family.samples if one.value] == [one.kind for one in found]


def test_a_failure_counts_for_a_day_from_its_end_or_until_it_is_replayed(wheel):
    wheel.schedules.put("daily", "echo", cron("0 0 * * *"))
    wheel.schedules.backfill("daily", LONG_AGO, LONG_AGO + timedelta(days=2))
    first, second, third = wheel.runs.list()
    for run, outcome in ((first, "failed"), (second, "failed"), (third, "lost")):
        wheel.work(run, outcome)
    assert wheel.concern("failed_runs") == "2 runs failed in the last day: daily."
    assert wheel.concern("lost_runs") == "1 run lost with a worker in the last day: daily."
    wheel.runs.replay(first.id)
    assert wheel.concern("failed_runs") == "1 run failed in the last day: daily."
    wheel.work(first, "failed")
    assert wheel.concern("failed_runs") == "2 runs failed in the last day: daily."
    wheel.wait("25h")
    assert (wheel.concern("failed_runs"), wheel.concern("lost_runs")) == (None, None)


def test_a_fresh_failure_is_found_behind_more_old_ones_than_are_read(local):
    local.fail_many(1100)
    assert local.concern("failed_runs") == "1,000+ runs failed in the last day: echo."
    local.wait("2d")
    local.prune()
    assert local.database.execute(lambda connection: connection.execute(incidents.select()).all()) == []
    local.work(local.delay(local.echo, at=LONG_AGO), "failed")
    assert local.concern("failed_runs") == "1 run failed in the last day: echo."


def test_the_firings_that_an_outage_cost_are_counted_and_named():
    wheel = Wheel(app := make_app(result_expires=None))
    with Timeline(app, "2030-01-01T00:30") as timeline:
        for number in range(30):
            wheel.schedules.put(f"s{number:02}", "echo", cron("0 * * * *"))
        timeline.advance("1h")
        assert "missed_firings" not in [one.kind for one in wheel.overview.concerns()]
        timeline.outage("3h")
        (text,) = [one.text for one in wheel.overview.concerns() if one.kind == "missed_firings"]
        assert text == "60 firings missed in the last day: s00, s01, s02 and others."
        timeline.advance("25h")
        assert "missed_firings" not in [one.kind for one in wheel.overview.concerns()]


@pytest.mark.parametrize(("can_stop", "shown"), [(True, "cancelled"), (False, "running")])
def test_a_step_that_cannot_be_stopped_is_shown_running_until_it_ends(local, can_stop, shown):
    local.show_a_worker(can_stop=can_stop)
    local.workflows.put("w", {"a": "echo"})
    flow = local.workflows.start("w")
    local.start(run := local.workflows.step_runs(flow.id, "a")[0])
    step = local.workflows.cancel(flow.id).steps["a"]
    assert (step.state, step.finished_at is None) == (shown, not can_stop)
    local.end(run)
    assert local.workflows.get_run(flow.id).steps["a"].state == "cancelled"
