"""A caller's open transaction holds up only callers with the same key, at any isolation level."""

from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime, timezone

import pytest
from sqlalchemy import NullPool, create_engine
from sqlalchemy.orm import Session

from celery_wheel.db.engine import parse_url
from celery_wheel.interception import settle_revocations
from celery_wheel.runs.sql import keys
from tests.support.django_project import write_django

AT = datetime(2040, 1, 1, tzinfo=timezone.utc)
# Far longer than any of this takes, and shorter than any server waits for a lock.
PATIENCE_S = 20


@pytest.fixture(params=["mariadb_url", "postgresql_url"])
def database_url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def elsewhere():
    threads = ThreadPoolExecutor(2)
    yield threads.submit
    threads.shutdown(wait=False)


@pytest.fixture
def connect(database_url, closing):
    engine = create_engine(parse_url(database_url), poolclass=NullPool)
    return lambda level="REPEATABLE READ": closing(engine.connect()).execution_options(isolation_level=level)


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_nodes_workers_and_neighbouring_keys_go_on(wheel, connect, elsewhere, level):
    def delay(key, **keywords):
        return wheel.delay(wheel.echo, key=key, **keywords)

    wheel.schedules.put("hourly", "echo", 3600, overlap="queue")
    connection = connect(level)
    # An old snapshot keeps MySQL from purging the index entries of keys that are used and freed below.
    connect().exec_driver_sql("SELECT count(*) FROM celery_wheel_runs").all()
    for key in ("a", "b", "c", "cc"):
        wheel.cancel(delay(key).id)
    held, sent, running, _, _ = (delay(key) for key in ("d", "f", "h", "j", "l"))
    triggered = wheel.schedules.trigger("hourly")
    wheel.commit(sent, running)
    wheel.claim(running)

    assert delay("b", connection=connection).id == delay("b", connection=connection).id
    delay("bb", connection=connection)
    assert delay("d", connection=connection).id == held.id
    assert not any(wheel.cancel(key=key, connection=connection) for key in ("e", "f", "h"))
    assert not wheel.cancel(sent.id, connection=connection)
    assert wheel.cancel(key="h", force=True, connection=connection)
    assert wheel.cancel(key="j", connection=connection)
    delay("j", connection=connection)
    delay("l", at=AT, replace=True, connection=connection)
    assert wheel.cancel(triggered.id, connection=connection)
    assert wheel.cancel(delay("n", connection=connection).id, connection=connection)

    def everyone_else():
        for key in (None, "0", "a", "ba", "c", "cc", "e", "f", "g", "i", "k", "m", "z"):
            assert delay(key, at=AT).id
        for key in ("a", "c", "k"):
            assert wheel.cancel(key=key)
        wheel.app.control.revoke([run.id for run in wheel.runs.list(key="j")])
        assert wheel.commit(held, triggered) == [held.id]
        wheel.work(held)
        wheel.work(sent)
        wheel.end(running)
        wheel.work(wheel.schedules.trigger("hourly"), "failed")

    elsewhere(everyone_else).result(PATIENCE_S)
    connection.commit()

    settle_revocations(wheel.context, wheel.database)
    assert [run.state for run in wheel.runs.list(key="j")] == ["waiting", "cancelled"]
    assert wheel.state(triggered) == "cancelled"
    assert [run.due_at for run in wheel.runs.list(key="l")] == [AT]
    assert delay("b").id == wheel.runs.list(key="b", state="waiting")[0].id
    assert len(wheel.runs.list(key="b")) == 2


@pytest.mark.parametrize("ending", ["commit", "rollback"])
@pytest.mark.parametrize("was_used", [False, True])
def test_a_caller_with_the_same_key_waits_and_blocks_nobody_meanwhile(
    wheel, connect, elsewhere, was_used, ending
):
    if was_used:
        wheel.cancel(wheel.delay(wheel.echo, key="a").id)
    connection = connect()
    mine = wheel.delay(wheel.echo, at=AT, key="a", connection=connection)

    theirs = elsewhere(wheel.delay, wheel.echo, at=AT, key="a")
    assert not wait([theirs], 0.3).done
    elsewhere(lambda: [wheel.delay(wheel.echo, key=key) for key in (None, "0", "b")]).result(PATIENCE_S)
    getattr(connection, ending)()

    assert (theirs.result(PATIENCE_S).id == mine.id) == (ending == "commit")
    assert len(wheel.runs.list(key="a", state="waiting")) == 1


def test_a_cancel_that_is_rolled_back_is_no_answer_to_another_caller(wheel, connect, elsewhere):
    run, first, second = wheel.delay(wheel.echo, at=AT), connect(), connect("READ COMMITTED")
    assert wheel.cancel(run.id, connection=first)

    answer = elsewhere(wheel.cancel, run.id, connection=second)
    assert not wait([answer], 0.3).done
    first.rollback()

    assert answer.result(PATIENCE_S)
    second.commit()
    assert wheel.state(run) == "cancelled"


def test_a_result_reads_revoked_only_after_the_commit(client, database_url, connect):
    wheel = client(database_url, result_backend="cache+memory://")
    undone, by_session, by_connection = (wheel.delay(wheel.echo, at=AT) for _ in range(3))

    def revoked():
        runs = (undone, by_session, by_connection)
        return [run for run in runs if wheel.app.AsyncResult(run.task_id).state == "REVOKED"]

    with Session(connect()) as session:
        wheel.cancel(undone.id, connection=session)
        session.rollback()
        wheel.cancel(by_session.id, connection=session)
        assert not revoked()
        session.commit()
    assert revoked() == [by_session]

    wheel.cancel(by_connection.id, connection=(connection := connect()))
    connection.commit()
    settle_revocations(wheel.context, wheel.database)
    assert revoked() == [by_session, by_connection]


def test_a_reused_key_stays_held_when_old_locks_are_pruned_or_lost(client, mariadb_url):
    wheel = client(mariadb_url)
    wheel.cancel(wheel.delay(wheel.echo, key="a").id)
    wheel.delay(wheel.echo, at=AT, key="other")
    with create_engine(parse_url(mariadb_url), poolclass=NullPool).begin() as connection:
        run = wheel.delay(wheel.echo, at=AT, key="a", connection=connection)

    def in_sql(statement):
        return wheel.database.execute(lambda connection: connection.exec_driver_sql(statement).rowcount)

    wheel.in_store(keys.prune, wheel.database.now_us() + 10**12)
    assert in_sql("SELECT * FROM celery_wheel_key_locks") == 1
    assert wheel.delay(wheel.echo, key="a").id == run.id

    wheel.in_store(keys.index_holders)
    in_sql("DELETE FROM celery_wheel_key_locks")
    assert wheel.delay(wheel.echo, key="a").id == run.id


def test_in_djangos_atomic_results_and_workflows_follow_the_commit(project, database_url):
    source = """
        from celery_wheel.contrib.django import wheel

        @app.task(name="note")
        def note(): ...
    """
    settings = {"CELERY_WHEEL_DJANGO_DATABASE": "default", "CELERY_RESULT_BACKEND": "cache+memory://"}
    write_django(project, database_url, source, **settings).python(
        """
        wheel.workflows.put("f", {"only": note})
        flow, cancelled = wheel.workflows.start("f", key="k"), wheel.delay(note, after=60)
        with transaction.atomic():
            revoked = wheel.delay(note, after=60)
            app.control.revoke(revoked.id)
            assert wheel.cancel(cancelled.id) and wheel.cancel(flow.steps["only"].run_id)
            assert [wheel.workflows.start("f", key=key).began for key in "kll"] == [False, True, False]
            assert app.AsyncResult(cancelled.id).state == "PENDING"
        assert [app.AsyncResult(run.id).state for run in (cancelled, revoked)] == ["REVOKED"] * 2
        assert wheel.workflows.get_run(flow.id).state == "cancelled"
        """
    )
