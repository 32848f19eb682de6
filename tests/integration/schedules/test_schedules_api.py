"""`wheel.schedules` on real databases, with no node running."""

import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from threading import Barrier
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import crontab
from sqlalchemy import update

from celery_wheel import ConfigError, ConflictError, InvalidError, NotFoundError, cron, every, once
from celery_wheel.base.instants import to_us
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.store import schema

TASK = "shop.report"
HOURLY = cron("0 * * * *", tz="UTC")


@pytest.fixture
def anywhere(make_wheel, database_url):
    return make_wheel(database_url)


@pytest.fixture
def set_time(wheel, monkeypatch):
    return lambda text: monkeypatch.setattr(wheel.context.clock, "now_us", lambda: to_us(at(text)))


def at(text):
    return datetime.fromisoformat(f"2030-01-01T{text}+00:00")


def entries(*names, **keywords):
    return [{"name": name, "task": TASK, "schedule": 60, **keywords} for name in names]


def names(schedules):
    return [schedule.name for schedule in schedules]


def test_a_schedule_is_put_read_edited_paused_and_deleted(anywhere):
    schedules = anywhere.schedules
    args = [at("09:00"), Decimal("1.10"), b"\xff", UUID(int=7), None, "it's 100% \\ \x00 😀"]
    first = schedules.put("digest", TASK, every(hours=6), args=args, missed="all", jitter=30)
    assert schedules.get("digest") == first
    assert (first.args, first.policy.missed, first.state) == (args, "all", "active")
    assert schedules.put(**first.to_dict()) == first
    assert schedules.put(**json.loads(json.dumps(first.to_json()))["definition"]) == first

    schedules.pause("digest", note="until it's 100% \\ mended")
    edited = schedules.put("digest", TASK, every(hours=6), args=[2], missed="all", jitter=30)
    assert (edited.args, edited.state, edited.note) == ([2], "paused", "until it's 100% \\ mended")
    assert schedules.get("digest") == edited
    assert schedules.resume("digest").next_run_at == first.next_run_at

    schedules.delete("digest")
    assert schedules.list() == []


def test_names_compare_byte_for_byte(anywhere):
    given = [
        "a",
        "A",
        "a ",
        " a",
        "á",
        "a\u0301",
        "ß",
        "ss",
        "😀",
        "😁",
        "a%",
        "a_",
        "a'",
        "a\\",
        '"',
        "%s",
        "?",
        ":a",
    ]
    given += ["😀" * 255, "NULL"]
    anywhere.schedules.put_many([{**entry, "args": [entry["name"]]} for entry in entries(*given)])
    assert names(anywhere.schedules.list()) == sorted(given)
    assert [anywhere.schedules.get(name).args for name in given] == [[name] for name in given]
    assert names(anywhere.schedules.list(prefix="a%")) == ["a%"]
    assert names(anywhere.schedules.list(contains="_")) == ["a_"]
    for name in given:
        anywhere.schedules.delete(name)
        assert name not in names(anywhere.schedules.list())


def test_lists_are_filtered_and_paged(anywhere):
    schedules = anywhere.schedules
    schedules.put_many(entries("a1", "a2", "a3", group="g") + entries("B1", task="shop.digest", args=[1]))
    schedules.pause("a2")
    assert names(schedules.list(state="paused")) == ["a2"]
    assert names(schedules.list(group="g", state="active")) == ["a1", "a3"]
    assert names(schedules.list(task="shop.digest")) == names(schedules.list(contains="b")) == ["B1"]
    first = schedules.list(prefix="a", limit=2)
    second = schedules.list(prefix="a", limit=2, after=first.next)
    assert (names(first), names(second), second.next) == (["a1", "a2"], ["a3"], None)


def test_many_and_large_schedules_go_in_as_they_are(anywhere):
    many = [{**entry, "args": [entry["name"]]} for entry in entries(*map(str, range(4100)))]
    many += entries(*"abcde", args=["x" * 600_000]) + entries(*"fghij", args=["'" * 600_000])
    done = []
    assert len(anywhere.schedules.put_many(many, progressed=done.append).created) == sum(done) == len(many)
    assert {one.name: one.args for one in anywhere.schedules.scan()} == {
        one["name"]: one["args"] for one in many
    }
    many[7]["args"] = ["edited"]
    changes = anywhere.schedules.put_many(many)
    assert ([new.name for _, new in changes.updated], len(changes.unchanged)) == (["7"], len(many) - 1)


def test_sync_makes_one_group_equal_and_leaves_the_rest(anywhere):
    schedules = anywhere.schedules
    schedules.put_many(entries("loose"))
    schedules.sync("other", entries("theirs"))
    schedules.sync("mine", entries("kept", "edited", "gone"))
    wanted = entries("kept", "new") + entries("edited", args=[1])
    before = schedules.list()
    foreseen = schedules.sync("mine", wanted, dry_run=True)
    assert schedules.list() == before
    for changes in (foreseen, schedules.sync("mine", wanted)):
        assert (names(changes.created), names(changes.unchanged)) == (["new"], ["kept"])
        assert (names(changes.deleted), names(changes.updated[0])) == (["gone"], ["edited"] * 2)
    assert names(schedules.list()) == ["edited", "kept", "loose", "new", "theirs"]

    with pytest.raises(ConflictError, match="belongs to the group 'other'"):
        schedules.sync("mine", entries("another", "theirs"))
    assert len(schedules.list()) == 5
    schedules.sync("mine", entries("theirs"), adopt=True)
    assert [(one.name, one.group) for one in schedules.list()] == [("loose", None), ("theirs", "mine")]


def test_concurrent_puts_of_a_new_name_create_it_once(anywhere):
    barrier = Barrier(4)

    def put(number):
        created = []
        for round in range(10):
            barrier.wait(60)
            created += anywhere.schedules.put_many(entries(f"a{round}", f"b{round}", args=[number])).created
        return names(created)

    with ThreadPoolExecutor(4) as threads:
        created = [name for some in threads.map(put, range(4)) for name in some]
    assert sorted(created) == names(anywhere.schedules.list())
    for round in range(10):
        assert anywhere.schedules.get(f"a{round}").args == anywhere.schedules.get(f"b{round}").args


def test_of_concurrent_creations_of_a_name_one_succeeds(anywhere):
    together = Barrier(4, timeout=60)

    def create(number):
        together.wait()
        with suppress(ConflictError):
            return anywhere.schedules.create("a", TASK, 60, args=[number]).args

    with ThreadPoolExecutor(4) as threads:
        assert list(filter(None, threads.map(create, range(4)))) == [anywhere.schedules.get("a").args]


def test_a_batch_that_another_has_overtaken_begins_again(anywhere, monkeypatch):
    anywhere.schedules.put("b", TASK, 5)
    loads = [schedules.load_sorted, lambda *_: []]
    monkeypatch.setattr(schedules, "load_sorted", lambda *given: loads.pop()(*given))
    changes = anywhere.schedules.put_many(entries("a", "b"))
    assert changes.names() == {"created": ["a"], "updated": ["b"], "unchanged": [], "deleted": []}


def test_a_large_batch_finds_the_few_that_are_stored(anywhere):
    anywhere.schedules.put_many(entries("7", "7 and a half"))
    changes = anywhere.schedules.put_many(entries(*map(str, range(200))))
    assert (len(changes.created), names(changes.unchanged)) == (199, ["7"])


def test_concurrent_syncs_of_a_group_leave_one_of_their_sets(anywhere):
    barrier = Barrier(3)

    def sync(name):
        barrier.wait(60)
        anywhere.schedules.sync("tenant", entries(name))

    with ThreadPoolExecutor(3) as threads:
        for round in range(5):
            list(threads.map(sync, [f"{letter}{round}" for letter in "abc"]))
            assert len(anywhere.schedules.list()) == 1


def test_a_forked_child_uses_connections_of_its_own(anywhere):
    def work(name):
        for number in range(20):
            anywhere.schedules.put(name, TASK, 60, args=[number])
            assert anywhere.schedules.get(name).args == [number]

    work("parent")
    children = [multiprocessing.get_context("fork").Process(target=work, args=[name]) for name in "ab"]
    for child in children:
        child.start()
    work("parent")
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0]
    assert [one.args for one in anywhere.schedules.list()] == [[19]] * 3


def test_a_backfill_is_added_once_and_again_after_a_pause_withdrew_it(anywhere):
    schedules = anywhere.schedules
    schedules.put("hourly", TASK, HOURLY)
    start = datetime(2020, 1, 1, tzinfo=timezone.utc)
    end = start + timedelta(hours=3)
    assert [schedules.backfill("hourly", start, end) for _ in range(2)] == [4, 0]
    schedules.pause("hourly")
    assert {run.state for run in anywhere.runs.list()} == {"cancelled"}
    assert schedules.backfill("hourly", start, end) == 4
    waiting = anywhere.runs.list(state="waiting")
    assert sorted(run.due_at for run in waiting) == [start + timedelta(hours=n) for n in range(4)]
    schedules.delete("hourly")
    assert anywhere.runs.list(state="waiting") == []


def test_a_put_that_pauses_withdraws_what_is_waiting(wheel):
    wheel.schedules.put("a", TASK, HOURLY)
    run = wheel.schedules.trigger("a")
    wheel.schedules.put("a", TASK, HOURLY, paused=True)
    assert wheel.runs.get(run.id).state == "cancelled"


def test_what_fell_due_during_a_pause_is_skipped(wheel, set_time):
    set_time("00:10")
    wheel.schedules.put("a", TASK, HOURLY)
    set_time("00:55")
    assert wheel.schedules.pause("a").next_run_at is None
    set_time("01:55")
    resumed = wheel.schedules.resume("a")
    assert (resumed.next_run_at, resumed.skipped) == (at("02:00"), 1)


@pytest.mark.parametrize("calendar", [HOURLY, every("1h")])
def test_a_trigger_does_not_move_the_next_occurrence(wheel, set_time, calendar):
    set_time("04:00")
    wheel.schedules.put("a", TASK, calendar)
    set_time("04:20")
    assert wheel.runs.get(wheel.schedules.trigger("a").id).due_at == at("04:20")
    assert wheel.schedules.get("a").next_run_at == at("05:00")


def test_a_schedule_lives_from_start_at_to_end_at_or_max_runs(wheel, set_time):
    def upcoming(calendar, **keywords):
        return wheel.schedules.put(repr(keywords), TASK, calendar, **keywords).upcoming(4)

    set_time("12:00")
    minutely = cron("* * * * *")
    assert upcoming(minutely, start_at=at("12:00:30"), end_at=at("12:03:30")) == [
        at(f"12:0{n}") for n in "123"
    ]
    assert upcoming(minutely, max_runs=2) == [at("12:01"), at("12:02")]
    set_time("14:00")
    assert upcoming(cron("0 15 * * *", tz="UTC"), start_at=at("13:58"))[0] == at("15:00")
    assert upcoming(every("24h"), start_at=at("14:30"))[:2] == [at("14:30"), at("14:30") + timedelta(days=1)]
    assert wheel.schedules.put("over", TASK, minutely, end_at=at("13:00")).state == "finished"


def test_jitter_spreads_schedules_and_is_the_same_for_every_reader(wheel, set_time):
    set_time("12:30")
    changes = wheel.schedules.put_many(entries(*map(str, range(50)), schedule=HOURLY, jitter="10m"))
    firings = [one.next_run_at for one in changes.created]
    assert len(set(firings)) == 50
    assert at("13:00") <= min(firings) < at("13:02") < at("13:08") < max(firings) < at("13:10")
    assert [one.next_run_at for one in wheel.schedules.list()] == firings


def test_a_task_may_be_a_name_a_task_or_a_signature(wheel):
    digest = wheel.app.tasks["shop.digest"]
    by_task = wheel.schedules.put("a", digest, crontab(0, 9), args=[7], tz=ZoneInfo("Asia/Tokyo"))
    by_signature = wheel.schedules.put("b", digest.s(7).set(queue="mail"), once(at("09:00")))
    assert (by_task.task, by_task.args, by_task.calendar.zone) == ("shop.digest", [7], "Asia/Tokyo")
    assert (by_signature.task, by_signature.args, by_signature.options) == (
        "shop.digest",
        [7],
        {"queue": "mail"},
    )
    assert wheel.schedules.put("c", "billing.elsewhere", 5, external=True).task == "billing.elsewhere"


def test_an_iterator_that_reuses_its_objects_is_read_as_it_stood_each_time(wheel):
    def reusing():
        entry = {"task": TASK, "schedule": {"every": 60}, "args": [0]}
        for number in (1, 2):
            entry["name"], entry["schedule"]["every"], entry["args"][0] = str(number), number, number
            yield entry

    created = wheel.schedules.put_many(reusing()).created
    assert [(one.describe(), one.args) for one in created] == [
        ("Every second", [1]),
        ("Every 2 seconds", [2]),
    ]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"task": "shop.reprot"}, "no task 'shop.reprot'. Did you mean 'shop.report'"),
        ({"task": "shop.digest"}, "do not fit the task"),
        ({"jiter": 5}, "Did you mean 'jitter'"),
        ({"missed": "al"}, "Did you mean 'all'"),
        ({"max_runs": True}, "max_runs"),
        ({"max_runs": ([],)}, "max_runs"),
        ({"schedule": True}, "not a duration"),
        ({"start_at": datetime(2030, 1, 1)}, "no time zone"),  # noqa: DTZ001
        ({"args": "abc"}, "must be a list"),
        ({"args": 0}, "must be a list"),
        ({"args": [object()]}, "cannot be stored"),
        ({"args": [{"__type__": "mine", "__value__": 1}]}, "cannot be stored"),
        ({"args": ["x" * 1_000_001]}, "limit is 1,000,000"),
        ({"args": nested(101)}, "nested more than 100"),
        ({"group": "beat_schedule"}, "kept for entries defined in code"),
        ({"name": "good"}, "defined twice"),
        ({"name": "a\n"}, "unprintable"),
    ],
)
def test_one_bad_definition_refuses_them_all(wheel, keywords, message):
    with pytest.raises(InvalidError, match=message):
        wheel.schedules.put_many([*entries("good", max_runs=1, schedule=1), entries("bad")[0] | keywords])
    assert wheel.schedules.list() == []


def test_an_unknown_name_gets_the_nearest_known_one(wheel):
    wheel.schedules.put_many({"morning-report": {"task": TASK, "schedule": 5}})
    for method in ("get", "pause", "resume", "trigger", "delete"):
        with pytest.raises(NotFoundError, match="Did you mean 'morning-report'"):
            getattr(wheel.schedules, method)("norming-report")


def test_an_entry_from_code_can_be_paused_but_not_changed(wheel):
    wheel.schedules.apply([Drafter(wheel.context).draft(entries("a")[0], from_code=True)])
    with pytest.raises(ConflictError, match="defined in code"):
        wheel.schedules.put("a", TASK, 5)
    with pytest.raises(ConflictError, match="defined in code"):
        wheel.schedules.delete("a")
    assert wheel.schedules.pause("a").state == "paused"


@pytest.mark.parametrize("column", ["calendar", "policy", "call"])
def test_a_spoiled_row_can_be_listed_and_defined_again(wheel, column):
    wheel.schedules.put("a", TASK, 60)
    database = wheel.context.store.databases[0]
    database.execute(
        lambda connection: connection.execute(update(schema.schedules).values({column: "{oops"}))
    )
    assert wheel.schedules.list()[0].to_json()["definition"] is None
    with pytest.raises(InvalidError, match="cannot be read"):
        wheel.schedules.trigger("a")
    assert wheel.schedules.put("a", TASK, 60).to_json()["definition"]["schedule"] == {"every": "1m"}


def test_several_databases_act_as_one(make_wheel, sqlite_url, mariadb_url):
    schedules = make_wheel([sqlite_url, mariadb_url]).schedules
    given = [f"n{number:02}" for number in range(30)]
    schedules.sync("g", entries(*given))
    assert names(schedules.list(after="n04", limit=10)) == given[5:15]
    for name in given[:8]:
        with pytest.raises(ConflictError):
            schedules.sync("h", entries(name, *"abcdefgh"))
    assert len(schedules.sync("g", []).deleted) == 30
    assert schedules.list() == []


def test_without_a_url_the_setting_is_named(make_wheel):
    with pytest.raises(ConfigError, match="wheel_url is not set"):
        make_wheel(None).schedules.put("a", TASK, 5, overlap="skip")
