"""However a stored countdown is cancelled, its result, a worker and `celery purge` get to know."""

import shlex

import pytest
from celery import chord
from celery.bin.celery import celery as celery_command
from click.testing import CliRunner

from celery_wheel.interception import settle_revocations
from tests.support import drain


@pytest.fixture
def wheel(client, sqlite_url, redis_url):
    made = client(sqlite_url, redis_url, result_backend=redis_url)
    made.show_a_live_node()
    return made


@pytest.mark.parametrize("how", ["revoke", "cancel"])
def test_one_worker_is_sent_a_copy_that_cannot_run(wheel, redis_url, how):
    member = chord([wheel.echo.s().set(countdown=60)], wheel.echo.s())().parent.results[0]
    delayed = wheel.delay(wheel.echo, after=60)

    for id in (member.id, member.id, delayed.id):
        wheel.app.control.revoke(id) if how == "revoke" else wheel.cancel(id)

    (notice,) = drain(redis_url)
    assert (notice.id, notice.headers["eta"], notice.headers["expires"][:4]) == (member.id, None, "1970")
    assert member.state == wheel.app.AsyncResult(delayed.id).state == "REVOKED"


def test_the_rpc_backend_is_told_where_the_caller_listens(client, sqlite_url, rabbitmq_url):
    wheel = client(sqlite_url, rabbitmq_url, result_backend="rpc://")
    wheel.show_a_live_node()
    result = wheel.echo.apply_async(countdown=60)
    assert wheel.cancel(result.id)
    result.get(timeout=60, propagate=False)
    assert result.state == "REVOKED"


def test_a_node_tells_the_worker_if_the_caller_could_not(client, sqlite_url, redis_url, proxy):
    link = proxy(redis_url)
    caller, node = client(sqlite_url, link.url), client(sqlite_url, redis_url)
    caller.show_a_live_node()
    result = caller.echo.apply_async(countdown=60)
    link.cut()
    assert caller.cancel(result.id)

    for _ in range(2):
        settle_revocations(node.context, node.database)

    assert [message.id for message in drain(redis_url)] == [result.id]


def test_purge_leaves_stored_countdowns_and_names_the_command_that_cancels_them(wheel, monkeypatch):
    monkeypatch.setattr("celery.bin.celery.find_app", lambda _: wheel.app)

    def celery(*arguments):
        result = CliRunner().invoke(celery_command, ["-A", "shop", *arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    assert "Not purged" not in celery("purge", "-f")
    stored = [wheel.echo.apply_async(countdown=60) for _ in range(3)]
    elsewhere = wheel.echo.apply_async(countdown=60, queue="other")

    output = celery("purge", "-f", "-Q", "celery")
    assert "Not purged: 3 tasks" in output
    assert len(wheel.runs.list(state="waiting")) == 4

    assert "Cancelled 3 runs" in celery(*shlex.split(output.partition("celery -A APP")[2]))
    assert [result.state for result in (*stored, elsewhere)] == ["REVOKED"] * 3 + ["PENDING"]
