"""`wheel.delay`, `cancel`, claims and pruning, on every database."""

import json
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest
from celery.schedules import crontab
from kombu.common import Broadcast
from redis import Redis
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from celery_wheel import InvalidError, StoreError
from celery_wheel.base.ids import partition_of, run_id
from celery_wheel.node.firing.commit import Commit
from celery_wheel.node.firing.planning import CommitContext
from celery_wheel.node.firing.recorder import SendRecorder
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.tickets import Ticket
from celery_wheel.runs.sql import endings, rows
from celery_wheel.workflows.sql import lifecycle
from tests.support import drain
from tests.support.fleet import claim, prune

AT = datetime(2040, 1, 1, tzinfo=timezone.utc)


def test_a_key_names_one_waiting_run_which_replace_moves(wheel):
    first = wheel.delay(wheel.echo.s(1), at=AT, key="Order")
    assert first == wheel.runs.get(first.id) == wheel.delay(wheel.echo.s(2), after=5, key="Order")
    assert wheel.delay(wheel.echo, at=AT, key="order").id != first.id

    moved = wheel.delay(wheel.echo.s(3), at=AT + timedelta(days=1), key="Order", replace=True)

    assert moved == wheel.runs.get(first.id)
    assert (moved.task_id, moved.send_at) == (first.task_id, AT + timedelta(days=1))
    assert (wheel.message(moved).headers["argsrepr"], wheel.message(moved).task_id) == ("(3,)", first.task_id)


def test_cancel_is_true_only_for_a_run_that_will_never_run(wheel):
    keyed = wheel.delay(wheel.echo, at=AT, key="a")
    named = wheel.delay(wheel.echo.s().set(task_id="mín"), at=AT, key="b")
    taken = wheel.delay(wheel.echo, key="c")
    wheel.commit(taken)

    assert all([wheel.cancel(key="a"), wheel.cancel(key="a"), wheel.cancel(keyed.id), wheel.cancel("mín")])
    assert not any([wheel.cancel(key="x"), wheel.cancel(key="c"), wheel.cancel(taken.id), wheel.cancel("x")])
    assert wheel.runs.get(named.id).state == "cancelled"
    assert {wheel.delay(wheel.echo, key=key).id for key in "ac"}.isdisjoint({keyed.id, taken.id})
    assert wheel.cancel(taken.id, force=True)
    assert not claim(wheel.database, Ticket(taken.id, 0))


def test_an_earlier_cancellation_does_not_answer_for_a_later_run_of_the_same_name(local):
    signature = local.echo.s().set(task_id="again")
    assert local.cancel(local.delay(signature, key="k").id)
    assert claim(local.database, Ticket(local.delay(signature, key="k").id, 0))

    assert (local.cancel("again"), local.cancel(key="k")) == (False, False)


@pytest.mark.parametrize("replace", [False, True])
def test_callers_that_race_for_a_key_get_the_same_run(wheel, replace):
    with ThreadPoolExecutor(4) as threads:
        raced = threads.map(
            lambda n: wheel.delay(wheel.echo.s(n), at=AT, key="k", replace=replace), range(24)
        )
        assert len({run.id for run in raced}) == len(wheel.runs.list()) == 1


def test_a_delay_commits_or_rolls_back_with_its_callers_transaction(wheel):
    kept = wheel.delay(wheel.echo, at=AT, key="kept")
    engine = create_engine(wheel.database.url)
    with Session(engine) as session:
        wheel.delay(wheel.echo, at=AT, key="undone", connection=session)
        wheel.delay_many([wheel.echo.s(1), wheel.echo.s(2)], at=AT, connection=session)
        assert wheel.cancel(key="kept", connection=session)
        session.rollback()
    assert list(wheel.runs.list()) == [kept]

    with engine.begin() as connection:
        wheel.delay(wheel.echo, at=AT, key="inside", connection=connection)
        if engine.name != "sqlite":
            wheel.delay(wheel.echo, at=AT, key="meanwhile")
        assert not wheel.runs.list(key="inside")
    assert wheel.runs.list(key="inside")
    engine.dispose()


def test_delay_many_streams_and_stores_all_or_nothing(wheel):
    def items(last):
        yield from (wheel.echo.s(number) for number in range(1200))
        yield from ({"signature": wheel.echo, "at": AT, "key": "twice"} for _ in range(2))
        yield last

    with pytest.raises(InvalidError, match=r"Item 1202: .*cannot be serialized"):
        wheel.delay_many(items(wheel.echo.s(object())), after=60)
    assert not wheel.runs.list()

    assert wheel.delay_many(items(wheel.echo), after=60) == 1202
    assert [run.due_at for run in wheel.runs.list(key="twice")] == [AT]


def test_delays_spread_over_several_databases_and_are_found_again(tmp_path, client):
    wheel = client([f"sqlite:///{tmp_path}/{name}.sqlite3" for name in "ab"])
    items = [{"signature": wheel.echo.s().set(task_id=f"task {n}"), "key": f"key {n}"} for n in range(20)]

    assert wheel.delay_many(items, at=AT) == 20

    assert all(wheel.cancel(key=f"key {n}") if n % 2 else wheel.cancel(f"task {n}") for n in range(20))
    with pytest.raises(InvalidError, match="several databases"):
        wheel.delay(wheel.echo, connection=object())


def test_a_database_that_is_down_holds_up_no_delay_or_revocation_in_another(
    mariadb_url, sqlite_url, proxy, client
):
    link = proxy(mariadb_url)
    wheel = client([link.url, sqlite_url])
    task_id = next(id for id in "abcdefgh" if partition_of(id) % 2)
    assert not wheel.runs.list()
    link.cut()

    assert wheel.delay_many([wheel.echo.s().set(task_id=task_id)], at=AT) == 1
    wheel.app.control.revoke(task_id)

    link.heal()
    assert wheel.runs.get(task_id).state == "cancelled"


@pytest.mark.parametrize(
    ("args", "keywords", "expected"),
    [
        ([object()], {}, "cannot be serialized"),
        (["x" * 1_000_000], {}, "the limit is 1,000,000"),
        ([], {"at": AT.replace(tzinfo=None)}, "no time zone"),
        ([], {"at": AT, "after": 1}, "not both"),
        ([], {"after": -1}, "between zero"),
        ([], {"key": "k" * 256}, "limit is 255"),
        ([], {"priority": "hihg"}, "Did you mean 'high'"),
        ([], {"retrys": 1}, "Did you mean 'retries'"),
        ([], {"connection": "default"}, "SQLAlchemy Connection or Session"),
    ],
)
def test_bad_input_is_an_error_at_the_call_and_nothing_is_stored(local, args, keywords, expected):
    with pytest.raises(InvalidError, match=expected):
        local.delay(local.echo.s(*args), **keywords)
    assert not local.runs.list()


def test_a_call_that_no_worker_could_make_is_refused(local):
    @local.app.task(shared=False)
    def one(only):
        return only

    for signature, expected in [
        (one.s(1, 2), "do not fit"),
        (local.app.signature("celery_wheel.http", ["nowhere"]), "no connection 'nowhere'"),
        *((one.s(1).set(expires=bad), "^expires is") for bad in (timedelta(1), "soon", [1], float("nan"))),
        (one.s(1).set(headers=3), "cannot send .* with its options"),
        (one.s(1).set(countdown=5), "after or at"),
        ("one", "takes a signature"),
    ]:
        with pytest.raises(InvalidError, match=expected):
            local.delay(signature)


def test_the_policy_reaches_the_message_and_expires_counts_from_sending(local):
    run = local.delay(local.echo.s().set(expires=30), after="1h", priority="high", timeout=2)
    message = local.message(run)
    assert (message.priority, message.headers["timelimit"]) == (7, [7, 2])
    assert message.expires_us / 1e6 == pytest.approx(run.due_at.timestamp() + 30, abs=20)


def test_only_a_long_countdown_that_a_run_can_hold_is_diverted(sqlite_url, redis_url, client):
    wheel = client(sqlite_url, redis_url, task_queues=[Broadcast("all")], task_default_queue="celery")
    wheel.show_a_live_node()

    stored = wheel.echo.apply_async(countdown=5, task_id="mine")
    wheel.echo.apply_async(countdown=60, queue="all")
    kept = [wheel.echo.apply_async(countdown=4), wheel.echo.apply_async(["x" * 1_000_000], countdown=60)]

    assert [run.task_id for run in wheel.runs.list()] == [stored.id] == ["mine"]
    assert [message.id for message in drain(redis_url)] == [result.id for result in kept]


def test_a_stored_countdown_sends_its_event_and_is_kept_if_that_fails(
    sqlite_url, redis_server, client, closing, caplog
):
    wheel = client(sqlite_url, redis_server.url, task_send_sent_event=True)
    wheel.show_a_live_node()
    listener = closing(Redis.from_url(redis_server.url).pubsub())
    listener.psubscribe("*celeryev*")
    listener.get_message(timeout=60)

    result = wheel.app.send_task("echo", countdown=60)

    event = json.loads(b64decode(json.loads(listener.get_message(timeout=60)["data"])["body"]))
    assert (event["type"], event["uuid"], event["queue"]) == ("task-sent", result.id, "celery")
    redis_server.stop()
    assert wheel.runs.get(wheel.app.send_task("echo", countdown=60).id).state == "waiting"
    assert "its task-sent event was lost" in caplog.text


def test_when_the_store_fails_a_countdown_goes_to_the_broker_and_can_start_only_once(
    mariadb_url, redis_url, proxy, client, monkeypatch
):
    link = proxy(mariadb_url)
    wheel = client(link.url, redis_url)
    wheel.show_a_live_node()
    put = rows.insert

    def put_and_lose_the_answer(*args):
        put(*args)
        link.cut()
        raise StoreError("The answer was lost.")

    monkeypatch.setattr(rows, "insert", put_and_lose_the_answer)
    unsure, plain = wheel.echo.apply_async(countdown=60), wheel.echo.apply_async(countdown=60)

    first, second = drain(redis_url)
    assert (first.id, first.headers["wheel_part"], second.id) == (unsure.id, unsure.id, plain.id)
    assert "wheel_part" not in second.headers
    direct = client(mariadb_url)
    assert claim(direct.database, Ticket(unsure.id, 0, "part"))
    assert not claim(direct.database, Ticket(unsure.id, 0), "another")


def test_one_worker_wins_a_claim_and_may_ask_again_after_an_unsure_answer(wheel):
    ticket = Ticket(wheel.delay(wheel.echo).id, 0)
    with ThreadPoolExecutor(4) as threads:
        won = [
            worker
            for worker, wins in zip(
                "abcd", threads.map(claim, [wheel.database] * 4, [ticket] * 4, "abcd"), strict=True
            )
            if wins
        ]

    assert len(won) == 1
    assert claim(wheel.database, ticket, won[0])
    assert (
        wheel.in_store(endings.end_plain_successes, [Ending(ticket.id, "succeeded", 1, None, 0, won[0])])
        == []
    )
    assert not claim(wheel.database, ticket, won[0])


def test_a_success_clears_a_schedules_failures_in_a_row(wheel):
    wheel.schedules.put("a", "echo", 3600, pause_after_failures=2)

    def end(outcome):
        run = wheel.schedules.trigger("a")
        assert claim(wheel.database, Ticket(run.id, 0))
        rest = wheel.in_store(endings.end_plain_successes, [Ending(run.id, outcome, 1, "boom", 0, "w")])
        return wheel.in_store(lifecycle.end, rest, wheel.database.now_us())

    assert [len(end(outcome)) for outcome in ("succeeded", "failed", "succeeded", "failed")] == [0, 1, 1, 1]
    assert wheel.schedules.get("a").state == "active"
    end("lost")
    assert wheel.schedules.get("a").state == "paused"


def test_a_crontabs_run_that_an_outage_kept_from_the_broker_obeys_the_starting_deadline(local):
    for name, schedule in (("crontab", crontab()), ("interval", 60)):
        local.schedules.put(name, "echo", schedule)
    database, now_us = local.database, local.database.now_us()
    terms = CommitContext(database, SendRecorder(database, None), None, "store", crontab_deadline_s=300)

    def commit(take, keys, after_s):
        def work(connection):
            at_us = now_us + after_s * 10**6
            take(made := Commit(connection, terms, at_us, at_us), keys)
            return [one.run for one in made.firings]

        return database.transact(work)

    ids = [run.id for run in commit(Commit.take_schedules, ["crontab", "interval"], 60)]

    assert len(commit(Commit.take_runs, ids, 120)) == 2
    assert [run.schedule for run in commit(Commit.take_runs, ids, 600)] == ["interval"]
    assert [run.state for run in local.runs.list(schedule="crontab")] == ["missed"]


def test_pruning_spares_a_backlog_and_lets_no_late_copy_run(database_url, client):
    wheel = client(database_url, wheel_history=0)
    long_ago = datetime(2020, 1, 1, tzinfo=timezone.utc)
    done, failed, backlog = (Ticket(wheel.delay(wheel.echo, at=long_ago).id, 0) for _ in range(3))
    part, unseen = (Ticket(run_id(5, 0, seed), 0, "part") for seed in "ab")

    def take(ticket, worker):
        row = RunRecord(ticket.id, partition=0, rank=2, attempt=0, due_us=5, task="echo")
        return claim(wheel.database, ticket, worker, row if ticket.kind == "part" else None)

    for ticket, outcome in ((done, "succeeded"), (failed, "failed"), (part, "succeeded")):
        assert take(ticket, "first")
        wheel.in_store(lifecycle.end, [Ending(ticket.id, outcome, wheel.database.now_us() - 10**6)], 0)
    prune(wheel.database, wheel.context.settings)

    assert {run.id for run in wheel.runs.list()} == {failed.id, backlog.id}
    assert [take(ticket, "second") for ticket in (done, part, backlog, unseen)] == [False, False, True, True]
