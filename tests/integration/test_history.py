"""`wheel.runs` and `wheel.overview`, on every database."""

from datetime import datetime, timedelta, timezone

import pytest
from celery import Celery

from celery_wheel import ConflictError, InvalidError, NotFoundError, Wheel, cron, every
from celery_wheel.runs.sql import firing, paging
from celery_wheel.store.schema import runs as runs_table
from celery_wheel.workflows.sql import lifecycle

START = datetime(2020, 1, 1, tzinfo=timezone.utc)
HOUR = timedelta(hours=1)


@pytest.fixture
def wheel(database_url):
    app = Celery("history", broker="memory://", set_as_current=False)
    app.conf.wheel_url = database_url
    wheel = Wheel(app)
    for name in ("a", "b"):
        wheel.schedules.put(name, "work", cron("0 * * * *"), external=True)
        wheel.schedules.backfill(name, START, START + 4 * HOUR)
    yield wheel
    wheel.context.store.close()


def fail(wheel, runs):
    (database,) = wheel.context.store.databases
    ids = [run.id for run in runs]
    database.transact(lambda connection: firing.commit(connection, database, ids, 1))
    database.transact(lambda connection: lifecycle.end_runs(connection, database, ids, "failed", 5, "boom"))


@pytest.mark.parametrize("oldest_first", [False, True])
def test_pages_cover_every_run_once_and_in_order_across_states(wheel, oldest_first):
    fail(wheel, wheel.runs.list()[::3])
    seen, after = [], None
    while True:
        page = wheel.runs.list(limit=3, after=after, oldest_first=oldest_first)
        seen += page
        if (after := page.next) is None:
            break

    assert len({run.id for run in seen}) == len(seen) == 10
    assert [run.due_at for run in seen] == sorted(
        [START + n * HOUR for n in range(5)] * 2, reverse=not oldest_first
    )


def test_runs_are_listed_by_schedule_state_and_time(wheel):
    fail(wheel, wheel.runs.list(until=START + HOUR))

    listed = wheel.runs.list(schedule="b", state="failed", since=START + HOUR)

    assert [(run.schedule, run.due_at, run.error) for run in listed] == [("b", START + HOUR, "boom")]
    assert wheel.overview.count_runs("failed") == 4


@pytest.mark.parametrize("oldest_first", [False, True])
def test_a_search_by_schedule_and_state_reads_the_sparser_index(wheel, oldest_first):
    (database,) = wheel.context.store.databases
    fail(wheel, wheel.runs.list(since=START + 2 * HOUR, until=START + 2 * HOUR))

    def index_for(state):
        search = paging.Search([state], {"schedule": "a"}, oldest_first=oldest_first)
        return database.execute(
            lambda c: paging.sparser_index(c, database, runs_table, search, samples=(1, 3))
        )

    assert (index_for("failed"), index_for("waiting")) == ("state", "schedule")
    for state, hours in (("failed", [2]), ("waiting", [0, 1, 3, 4])):
        found = wheel.runs.list(schedule="a", state=state, oldest_first=oldest_first)
        assert sorted(run.due_at for run in found) == [START + n * HOUR for n in hours]


def test_a_pause_withdraws_only_its_own_runs(wheel):
    fail(wheel, wheel.runs.list(since=START + HOUR))

    wheel.schedules.pause("a")

    assert {run.schedule: run.state for run in wheel.runs.list(until=START)} == {
        "a": "cancelled",
        "b": "waiting",
    }


def test_a_replay_is_a_new_attempt_of_the_same_run(wheel):
    run = wheel.runs.list()[0]
    with pytest.raises(ConflictError, match="is waiting"):
        wheel.runs.replay(run.id)
    fail(wheel, [run])

    again = wheel.runs.replay(run.id)

    assert (again.id, again.due_at, again.state, again.attempt) == (run.id, run.due_at, "waiting", 1)
    assert (again.error, again.finished_at) == (None, None)


def test_replaying_all_takes_only_the_failed_runs_that_match(wheel):
    fail(wheel, wheel.runs.list(until=START + 2 * HOUR))

    assert wheel.runs.replay_all(schedule="a") == 3

    assert {run.schedule for run in wheel.runs.list(state="failed")} == {"b"}


def test_bad_questions_are_refused_by_name(wheel):
    with pytest.raises(NotFoundError, match="nö such"):
        wheel.runs.get("nö such")
    with pytest.raises(InvalidError, match="Did you mean 'failed'"):
        wheel.runs.list(state="fialed")
    with pytest.raises(InvalidError, match="after is 'x'"):
        wheel.runs.list(after="x")
    with pytest.raises(InvalidError, match="no time zone"):
        wheel.runs.list(since=START.replace(tzinfo=None))
    with pytest.raises(InvalidError, match="not the id of a run"):
        wheel.runs.replay_many(["x"])


def test_what_is_next_merges_schedules_and_waiting_runs_of_any_priority(wheel):
    for name in ("a", "b"):
        wheel.schedules.delete(name)
    wheel.schedules.put("later", "work", every(hours=2), external=True, priority="critical")
    wheel.schedules.put("sooner", "work", every(hours=1), external=True, priority="low")
    run = wheel.schedules.trigger("later")

    upcoming = wheel.overview.upcoming()

    assert [(one.schedule, one.run_id) for one in upcoming] == [
        ("later", run.id),
        ("sooner", None),
        ("later", None),
    ]
