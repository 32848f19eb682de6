"""The broker owns a delivered message and the store only vetoes, whatever befalls the worker or the broker."""

import signal
from datetime import datetime, timedelta, timezone

import pytest
from redis import Redis

from celery_wheel import every
from celery_wheel.broker.queues import asking, queue_depth
from celery_wheel.runs.rules.tickets import Ticket
from tests.support import RabbitMQ, drain, wait_for
from tests.support.fleet import Fleet, claim
from tests.support.variants import soaking, usually_on_broker

SOURCE = """
    import ctypes
    from celery_batches import Batches

    @app.task(name="blocking", acks_late=True)
    def blocking(seconds):
        record("blocking")
        ctypes.PyDLL(None).sleep(seconds)  # It keeps the GIL.

    @app.task(name="batched", base=Batches, flush_every=2, flush_interval=0.2)
    def batched(requests):
        for request in requests:
            record("batched", number=request.args[0])

    @app.task(name="count")
    def count():
        record("count")
        return sum(b'"count"' in line for line in open("journal.jsonl", "rb"))

    if not os.environ.get("OLD_CODE"):
        @app.task(name="new")
        def new():
            pass
"""
QUORUM = {"task_default_queue_type": "quorum", "broker_transport_options": {"confirm_publish": True}}


def depth(fleet):
    with asking(fleet.plain) as connection:
        return queue_depth(connection, "celery")


@pytest.mark.parametrize("broker", ["redis", *soaking("rabbitmq")])
def test_a_task_that_stops_every_heartbeat_is_started_once(request, project, closing, mariadb_url, broker):
    options = {"broker_transport_options": {"global_keyprefix": "ours:"}} if broker == "redis" else {}
    fleet = closing(Fleet(project, mariadb_url, request.getfixturevalue(f"{broker}_url"), SOURCE, **options))
    fleet.start("--pool=threads")
    run = fleet.delay("blocking", 6)
    project.wait_for_journal("blocking")
    project.worker()

    assert fleet.wait(run.id, "succeeded").attempt == 0
    assert len(project.journal("blocking")) == 1
    assert "counts as dead" not in fleet.node.log


@pytest.mark.parametrize("broker", ["redis", *soaking("quorum", "classic")])
def test_a_worker_without_its_database_keeps_only_its_prefetch_and_leaves_runs_to_others(
    request, project, closing, proxy, mariadb_url, broker
):
    url, link = (
        request.getfixturevalue("redis_url" if broker == "redis" else "rabbitmq_url"),
        proxy(mariadb_url),
    )
    fleet = closing(Fleet(project, mariadb_url, url, **(QUORUM if broker == "quorum" else {})))
    link.cut()
    project.beat()
    runs = [fleet.delay("echo", number) for number in range(30)]
    wait_for(lambda: depth(fleet) == 30)
    broken = project.worker(env={"OTHER_WHEEL_URL": link.url})

    for expected in (["a"], ["a", "b"], ["a", "b", "c"]):
        fleet.plain.send_task("echo", expected[-1:])
        wait_for(lambda expected=expected: fleet.echoed() == expected)
    (reserved,) = fleet.plain.control.inspect(limit=1, timeout=60).reserved().values()
    assert len(reserved) <= 4
    healthy = project.worker()
    assert {fleet.wait(run.id, "succeeded").worker.partition(":")[0] for run in runs} == {"worker3@test"}
    assert sorted(fleet.echoed()[3:]) == list(range(30))

    healthy.stop()
    link.heal()
    fleet.wait(fleet.delay("echo", "healed").id, "succeeded")
    assert "Traceback" not in broken.log


def test_a_claim_that_is_committed_after_its_connection_broke_is_released(
    project, closing, proxy, mariadb_url, redis_url
):
    fleet, link = closing(Fleet(project, mariadb_url, redis_url)), proxy(mariadb_url)
    worker = fleet.start("--concurrency=2", env={"OTHER_WHEEL_URL": link.url})
    known = fleet.wait(fleet.delay("held", "known").id, "running")
    unknown = fleet.wait(fleet.wheel.delay(fleet.app.signature("echo", queue="elsewhere")).id, "sent")
    link.cut()
    fleet.delay("echo", "unanswered")
    worker.wait_for_log("leaves their messages to others")
    (database,) = fleet.wheel.context.store.databases
    assert claim(database, Ticket(unknown.id, 0), worker=known.worker)

    link.heal()

    assert fleet.wait(unknown.id, "sent").attempt == 0
    assert fleet.wheel.runs.get(known.id).state == "running"
    fleet.release("known")
    assert fleet.wait(known.id, "succeeded").attempt == 0


def test_a_worker_with_the_wrong_store_leaves_runs_to_others(project, closing, sqlite_url, redis_url):
    fleet = closing(Fleet(project, sqlite_url, redis_url))
    wrong = fleet.start(env={"OTHER_WHEEL_URL": f"sqlite:///{project.folder}/wrong.sqlite3"})
    runs = [fleet.delay("echo", number) for number in range(10)]
    wrong.wait_for_log("no scheduler has ever used")
    wrong.wait_for_log("leaves their messages to others")

    project.worker()

    for run in runs:
        fleet.wait(run.id, "succeeded")
    assert sorted(fleet.echoed()) == list(range(10))


def test_a_worker_of_another_app_and_store_runs_each_message_once_and_its_retries_too(
    project, closing, sqlite_url, redis_url
):
    source = """
    if os.environ.get("OTHER_WHEEL_URL"):
        app.main = "other"
    """
    fleet = closing(Fleet(project, sqlite_url, redis_url, source))
    project.beat()
    fleet.wheel.schedules.put("one", "echo", every(seconds=0.2), args=["one"], overlap="skip", external=True)
    copied, retrying = fleet.delay("echo", "copied"), fleet.delay("retry", 0.6, 2)
    for run in (copied, retrying):
        fleet.wait(run.id, "sent")
    with Redis.from_url(redis_url) as redis:
        (copy,) = (one for one in redis.lrange("celery", 0, -1) if b"copied" in one)
        redis.lpush("celery", copy.replace(b'"delivery_tag": "', b'"delivery_tag": "again'))

    other = project.worker(env={"OTHER_WHEEL_URL": f"sqlite:///{project.folder}/other.sqlite3"})

    assert [entry["retries"] for entry in project.wait_for_journal("retry", 3)] == [0, 1, 2]
    other.wait_for_log(f"echo[{copied.task_id}] is not run")
    # The sender hears nothing, as from a worker without wheel_url. It neither repeats a run nor waits for it.
    fleet.wait(copied.id, "untracked")
    wait_for(lambda: fleet.echoed().count("one") >= 2)
    ran = [entry["task_id"] for entry in project.journal("echo")]
    assert copied.task_id in ran
    assert len(ran) == len(set(ran))


def test_a_purged_run_frees_its_schedule_although_the_queue_never_empties(
    project, closing, mariadb_url, redis_url
):
    source = """
    @app.task(name="again")
    def again():
        time.sleep(0.02)
        again.delay()
    """
    fleet = closing(Fleet(project, mariadb_url, redis_url, source))
    project.beat()
    fleet.wheel.schedules.put("one", "echo", every(seconds=0.2), args=["one"], overlap="skip", external=True)
    (purged,) = wait_for(lambda: fleet.wheel.runs.list(schedule="one", state="sent"))
    wait_for(lambda: fleet.wheel.schedules.get("one").skipped >= 10)
    assert len(drain(redis_url, "celery")) == 1
    for _ in range(20):
        fleet.plain.send_task("again")

    project.worker()

    assert fleet.wait(purged.id, "succeeded").attempt == 0
    wait_for(lambda: len(fleet.echoed()) >= 2)


@pytest.mark.soak
def test_a_run_that_a_draining_worker_has_prefetched_stays_sent(project, closing, mariadb_url, redis_url):
    fleet = closing(Fleet(project, mariadb_url, redis_url))
    draining = fleet.start()
    fleet.delay("held", "long")
    wait_for(lambda: fleet.began("long"))
    fleet.wheel.schedules.put("one", "echo", every(seconds=0.2), args=["one"], overlap="skip", external=True)
    prefetched = fleet.delay("echo", "prefetched")
    draining.wait_until(lambda: draining.log.count("] received") == 3)

    draining.signal(signal.SIGTERM)
    skipped = fleet.wheel.schedules.get("one").skipped
    wait_for(lambda: fleet.wheel.schedules.get("one").skipped >= skipped + 20)

    assert [run.state for run in fleet.wheel.runs.list(schedule="one")] == ["sent"]
    assert fleet.wheel.runs.get(prefetched.id).state == "sent"
    fleet.release("long")
    assert draining.wait() == 0
    project.worker()
    fleet.wait(prefetched.id, "succeeded")
    assert "vanished" not in fleet.node.log


def test_what_the_store_vetoes_and_what_it_lets_run_again(project, closing, postgresql_url, redis_url):
    fleet = closing(Fleet(project, postgresql_url, redis_url, SOURCE, result_backend=redis_url))
    project.beat()
    fleet.wheel.schedules.put("prompt", "echo", every(seconds=1), deadline=2, max_runs=1, external=True)
    (late,) = wait_for(lambda: fleet.wheel.runs.list(schedule="prompt", state=["sent", "missed"]))
    unknown = fleet.delay("new", retries=1000, backoff=0.01)
    batched = [fleet.delay("batched", number) for number in range(3)]
    wait_for(lambda: datetime.now(timezone.utc) > late.due_at + timedelta(seconds=2))
    old = project.worker(env={"OLD_CODE": "1"})
    eta = datetime.now(timezone.utc) + timedelta(seconds=2)
    for word in ("one", "two"):
        fleet.plain.send_task("echo", [word], task_id="shared", eta=eta)

    fleet.wait(late.id, "missed")
    wait_for(lambda: sorted(fleet.echoed()) == ["one", "two"])
    counted = fleet.wait(fleet.delay("count").id, "succeeded")
    assert fleet.plain.AsyncResult(counted.task_id).get(60) == 1
    fleet.wheel.runs.replay(counted.id)
    fleet.wait(counted.id, "succeeded")
    assert fleet.plain.backend.get_task_meta(counted.task_id, cache=False)["result"] == 2
    for run in batched:
        fleet.wait(run.id, "succeeded")
    wait_for(lambda: fleet.wheel.runs.get(unknown.id).attempt)

    old.kill()
    project.worker()
    fleet.wait(unknown.id, "succeeded")
    assert sorted(entry["number"] for entry in project.journal("batched")) == [0, 1, 2]


@usually_on_broker("redis")
def test_runs_that_were_claimed_ahead_are_released_behind_a_long_task_and_outlive_a_kill(
    project, closing, mariadb_url, broker_url
):
    source = """
    ordinals = iter(range(1, 10**6))

    @app.task(name="quick")
    def quick(number):
        record("quick", number=number)
        if (ordinal := next(ordinals)) == 301:
            hold("long")
        if ordinal == 600 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getppid(), 9)

    from kombu import Message
    from celery_wheel import Wheel
    from celery_wheel.compat.intake.redis_gate import RedisGate

    def noting_states(give_back):
        def noted(self, *given):
            for message in given[0] if given else [self]:
                record("given back", state=Wheel(app).runs.get(message.headers["id"]).state)
            give_back(self, *given)
        return noted

    RedisGate.give_back, Message.requeue = noting_states(RedisGate.give_back), noting_states(Message.requeue)
    """
    fleet = closing(Fleet(project, mariadb_url, broker_url, source))
    project.beat()
    fleet.wheel.delay_many(fleet.app.signature("quick", [number]) for number in range(900))
    wait_for(lambda: depth(fleet) == 900)
    doomed = project.worker()
    wait_for(lambda: fleet.began("long"))
    wait_for(lambda: len(fleet.wheel.runs.list(state="running")) == 1)
    wait_for(lambda: depth(fleet) >= 900 - 301 - 8, what="all but Celery's prefetch to be given back")
    # A worker of the first release would drop the message of a run that is still claimed.
    assert "running" not in {entry["state"] for entry in project.journal("given back")}

    fleet.release("long")
    doomed.wait()
    doomed.kill()
    project.worker()

    wait_for(lambda: not fleet.wheel.runs.list(state=["waiting", "sending", "sent", "running"]), 90)
    assert {entry["number"] for entry in project.journal("quick")} == set(range(900))


def test_ordinary_messages_of_a_killed_worker_do_not_wait_for_the_visibility_timeout(
    project, closing, sqlite_url, redis_url
):
    fleet = closing(Fleet(project, sqlite_url, redis_url))
    doomed = fleet.start()
    fleet.plain.send_task("held", ["long"])
    wait_for(lambda: fleet.began("long"))
    for number in range(3):
        fleet.plain.send_task("echo", [number])
    doomed.wait_until(lambda: doomed.log.count("] received") == 4)
    project.worker("-Q", "other")
    fleet.plain.send_task("held_late", ["alive"], queue="other")
    wait_for(lambda: fleet.began("alive"))

    doomed.kill()
    fleet.node.wait_for_log("counts as dead")
    project.worker("-Q", "celery,other")

    wait_for(lambda: sorted(fleet.echoed()) == [0, 1, 2])
    assert (fleet.began("long"), fleet.began("alive")) == (1, 1)
    fleet.release("alive")


@pytest.mark.parametrize("kind", ["mariadb", *soaking("postgresql")])
def test_rows_that_a_users_transaction_has_locked_hold_up_only_their_own_runs(
    request, project, closing, redis_url, kind
):
    fleet = closing(Fleet(project, request.getfixturevalue(f"{kind}_url"), redis_url))
    worker, running = fleet.start("--concurrency=2"), fleet.delay("held", "running")
    wait_for(lambda: fleet.began("running"))
    fleet.plain.control.cancel_consumer("celery", reply=True, limit=1, timeout=60)
    sent, *others = (fleet.delay("echo", number) for number in range(5))
    for run in (sent, *others):
        fleet.wait(run.id, "sent")

    with fleet.wheel.context.store.databases[0].connect() as connection:
        connection.exec_driver_sql("BEGIN")
        for run in (sent, running):
            connection.exec_driver_sql(
                f"SELECT id FROM celery_wheel_runs WHERE id = '{run.id}' FOR UPDATE"
            ).all()
        fleet.release("running")
        project.wait_for_journal("ended")
        fleet.plain.control.add_consumer("celery")
        for run in others:
            fleet.wait(run.id, "succeeded")
        assert 0 not in fleet.echoed()
        connection.exec_driver_sql("ROLLBACK")

    for run in (sent, running):
        fleet.wait(run.id, "succeeded")
    # A claim that had waited for the locks would have timed out, and said so.
    assert "will try again" not in worker.log


@pytest.mark.parametrize("kind", ["postgresql", *soaking("mariadb")])
def test_an_open_edit_or_a_slow_receiver_holds_up_no_other_run(request, project, closing, redis_url, kind):
    source = """
    signals.run_failed.connect(lambda **_: hold("receiver"), weak=False)
    """
    fleet = closing(Fleet(project, request.getfixturevalue(f"{kind}_url"), redis_url, source))
    schedules, hourly = fleet.wheel.schedules, every(hours=1)
    fleet.wheel.workflows.put("failing", {"only": {"task": "fail", "external": True}})
    schedules.put("exclusive", "echo", hourly, args=["exclusive"], overlap="skip", external=True)
    schedules.put("task", "fail", hourly, external=True, pause_after_failures=1)
    schedules.put("workflow", schedule=hourly, workflow="failing", pause_after_failures=1)
    project.beat()
    exclusive, task, workflow = map(schedules.trigger, ("exclusive", "task", "workflow"))
    wait_for(lambda: depth(fleet) == 3)

    with fleet.wheel.context.store.databases[0].connect() as connection:
        connection.exec_driver_sql("BEGIN")
        connection.exec_driver_sql("SELECT name FROM celery_wheel_schedules FOR UPDATE").all()
        worker = project.worker()
        project.wait_for_journal("fail", 2)
        fleet.wait(exclusive.id, "waiting")
        fleet.wait(fleet.delay("echo", "other").id, "succeeded")
        fleet.wait(fleet.delay("fail").id, "failed")
        assert fleet.echoed() == ["other"]
        connection.exec_driver_sql("ROLLBACK")

    for run, state in ((exclusive, "succeeded"), (task, "failed"), (workflow, "failed")):
        fleet.wait(run.id, state)
    wait_for(lambda: fleet.began("receiver"))
    fleet.release("receiver")
    assert schedules.get("task").paused
    assert schedules.get("workflow").paused
    assert "will try again" not in worker.log


def test_a_message_that_comes_back_while_another_run_of_its_schedule_executes_waits_in_the_store(
    project, closing, mariadb_url, redis_url
):
    fleet = closing(Fleet(project, mariadb_url, redis_url))
    database, node = fleet.wheel.context.store.databases[0], project.beat()
    fleet.wheel.schedules.put("one", "echo", every(seconds=0.2), overlap="skip", max_runs=2, external=True)
    (first,) = wait_for(lambda: fleet.wheel.runs.list(schedule="one", state="sent"))
    give_up = f"UPDATE celery_wheel_runs SET state = 'untracked' WHERE id = '{first.id}'"
    database.execute(lambda connection: connection.exec_driver_sql(give_up))
    (second,) = wait_for(lambda: fleet.wheel.runs.list(schedule="one", state="sent"))
    node.stop()

    assert claim(database, Ticket(second.id, 0))
    assert not claim(database, Ticket(first.id, 0), "another")
    assert fleet.wheel.runs.get(first.id).state == "waiting"


def test_occurrences_that_rabbitmq_drops_as_expired_are_missed(project, closing, mariadb_url, rabbitmq_url):
    source = """
    signals.run_missed.connect(lambda **_: record("missed"), weak=False)
    """
    fleet = closing(Fleet(project, mariadb_url, rabbitmq_url, source))
    project.beat()
    keywords = {"options": {"expires": 0.5}, "max_runs": 3, "missed": "all", "external": True}
    fleet.wheel.schedules.put("brief", "echo", every(seconds=0.2), **keywords)

    wait_for(lambda: len(fleet.wheel.runs.list(state="missed")) == 3)
    assert len(project.wait_for_journal("missed", 3)) == 3


@pytest.mark.soak
def test_delays_that_expire_behind_a_busy_worker_are_missed_and_announced(
    project, closing, mariadb_url, rabbitmq_url
):
    source = """
    celery_signals.task_revoked.connect(lambda expired, **_: record("revoked", expired=expired), weak=False)
    """
    fleet = closing(Fleet(project, mariadb_url, rabbitmq_url, source))
    fleet.start("--prefetch-multiplier=1")
    fleet.delay("held", "busy")
    wait_for(lambda: fleet.began("busy"))
    runs = [fleet.wheel.delay(fleet.app.signature("echo", expires=1)) for _ in range(10)]
    wait_for(lambda: datetime.now(timezone.utc) > runs[-1].due_at + timedelta(seconds=4))

    fleet.release("busy")

    wait_for(lambda: len(fleet.wheel.runs.list(state="missed")) == 10)
    assert [entry["expired"] for entry in project.wait_for_journal("revoked", 10)] == [True] * 10


@pytest.mark.soak
def test_transient_runs_are_sent_again_after_rabbitmq_restarts_even_for_a_user_with_few_rights(
    project, closing, mariadb_url
):
    server = closing(RabbitMQ(durable=True))
    names = r"^(celery|celeryev|amq\.default|(reply\.)?celery\.pidbox|.*\.celery\.pidbox|celeryev\..*)$"
    url = server.create_user(server.create_vhost(), names, names, names)
    fleet = closing(Fleet(project, mariadb_url, url, task_default_delivery_mode="transient"))
    node = project.beat()
    runs = [fleet.delay("echo", number) for number in range(3)]
    for run in runs:
        fleet.wait(run.id, "sent")

    server.restart()

    node.wait_for_log("vanished from the broker")
    project.worker()
    for run in runs:
        fleet.wait(run.id, "succeeded")
    assert sorted(fleet.echoed()) == [0, 1, 2]
