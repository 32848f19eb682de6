from datetime import datetime, timedelta, timezone
from threading import Event

import pytest
from celery import Celery

from celery_wheel import Wheel
from celery_wheel.cluster.rules.nodes import Sample
from celery_wheel.cluster.sql import nodes
from celery_wheel.flower.schedules import pages, rest
from celery_wheel.monitor.metrics import Metrics
from celery_wheel.monitor.rules.concerns import Backlog


@pytest.fixture
def wheel(database_url):
    app = Celery("overview", broker="memory://", set_as_current=False)
    app.conf.wheel_url = database_url
    wheel = Wheel(app)
    yield wheel
    wheel.context.store.close()


def test_the_samples_of_all_nodes_are_summed_by_step(wheel):
    database = wheel.context.store.databases[0]
    at_us = database.now_us() - 600_000_000
    with database.connect() as connection:
        nodes.add_sample(connection, database, "a", Sample(at_us, 30, 1, 1000, 5000))
        nodes.add_sample(connection, database, "b", Sample(at_us, 10, 2, 5000, 9000))
        nodes.add_sample(connection, database, "a", Sample(at_us - 3_600_000_000, 7, 0, 1, 1))
    (period,) = [one for one in wheel.overview.trend("1h") if one.sent]
    assert 0 <= at_us / 1e6 - period.start.timestamp() < period.length_s == 60
    assert (period.sent, period.missed, period.p99_lateness_s) == (40, 3, 0.009)
    assert period.median_lateness_s == pytest.approx(0.002)


def test_only_what_is_overdue_is_backlog(wheel):
    now = datetime.now(timezone.utc)
    wheel.schedules.put("soon", "x", "30m", external=True)
    assert wheel.overview.backlog() == Backlog(0, 0, 0)
    for hours in (-1, 2):
        wheel.delay(wheel.app.signature("x"), at=now + timedelta(hours=hours))
    assert wheel.overview.backlog() == Backlog(0, 1, pytest.approx(3600, abs=120))
    assert (wheel.overview.count_due("1h"), wheel.overview.run_counts(["waiting"], "1m")["waiting"]) == (2, 1)


def test_outcomes_are_the_latest_runs_in_order(wheel):
    wheel.schedules.put("a", "x", "1h", external=True)
    ids = [wheel.schedules.trigger("a").id for _ in range(3)]
    outcomes = wheel.overview.outcomes(["a", "b"], count=2)
    assert ([one.run_id for one in outcomes["a"]], outcomes["b"]) == (ids[1:], [])


def test_a_search_reads_a_bounded_stretch_and_says_where_to_go_on(wheel):
    names = ("a", "ab", "b", "c", "d", "db", "e")
    wheel.schedules.put_many({name: {"task": "x", "schedule": 60, "external": True} for name in names})
    answers = [
        wheel.schedules.list(contains="B", after=after, most_read=2) for after in (None, "ab", "c", "db")
    ]
    assert [([one.name for one in page], page.next) for page in answers] == [
        (["ab"], "ab"),
        (["b"], "c"),
        (["db"], "db"),
        ([], None),
    ]
    assert [one["name"] for one in rest.list_schedules(wheel, contains="B")["items"]] == ["ab", "b", "db"]
    assert [one.name for one in pages.schedules(wheel, q="b*")["page"]] == ["b"]


def test_a_scrape_keeps_its_answer_when_the_next_has_begun(wheel, monkeypatch):
    metrics, may_go_on = Metrics(wheel.context), Event()
    (first := metrics.read()).result(60)
    monkeypatch.setattr(metrics, "_stored", lambda: may_go_on.wait(60) and [])
    second = metrics.read()
    assert [next(one.collect()).samples[0].value for one in (first, second)] == [1, 0]
    may_go_on.set()
