"""The fixtures that every other test leans on."""

import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
import redis
import sqlalchemy as sa
from celery import Celery
from kazoo.client import KazooClient

from tests.support import Ensemble, PostgreSQL, RabbitMQ, Redis, ZooKeeper, drain, mysql_family, wait_for
from tests.support.reaper import is_alive


def test_a_database_starts_empty(database_url):
    assert sa.inspect(sa.create_engine(database_url, poolclass=sa.NullPool)).get_table_names() == []


def test_a_chroot_starts_empty(zookeeper_hosts):
    client = KazooClient(zookeeper_hosts)
    client.start()
    assert client.get_children("/") == []
    client.stop()
    client.close()


def test_messages_can_be_drained_and_watched(broker_url, watch):
    assert drain(broker_url) == []
    with Celery(broker=broker_url, set_as_current=False) as app:
        app.send_task("first", [1])
        (first,) = wait_for(lambda: drain(broker_url))
        watcher = watch(broker_url)
        app.send_task("second", kwargs={"n": 2})
        (second,) = watcher.wait()
    assert (first.task, first.args, second.task, second.kwargs) == ("first", [1], "second", {"n": 2})


def test_a_worker_runs_a_task_that_writes_to_the_journal(project, redis_url):
    source = """
        @app.task
        def greet(name):
            record("greeted", name=name)
    """
    worker = project.write(source, broker_url=redis_url).worker()
    task_id = project.python("print(greet.delay('you').id)").stdout.strip()
    (entry,) = project.wait_for_journal("greeted")
    assert (entry["name"], entry["task_id"]) == ("you", task_id)
    children = worker.children()
    worker.kill()
    assert children
    assert not any(map(is_alive, children))


def test_a_proxy_delays_freezes_cuts_and_heals(redis_url, proxy):
    link = proxy(redis_url, latency_s=0.1)
    with socket.create_connection(("127.0.0.1", link.port), timeout=30) as connection:
        began = time.monotonic()
        connection.sendall(b"PING\r\n")
        assert connection.recv(100) == b"+PONG\r\n"
        assert time.monotonic() - began >= 0.1

        link.latency_s = 0
        link.freeze()
        connection.sendall(b"PING\r\n")
        connection.settimeout(0.2)
        with pytest.raises(TimeoutError):
            connection.recv(100)
        connection.settimeout(30)
        link.heal()
        assert connection.recv(100) == b"+PONG\r\n"

        link.cut()
        assert connection.recv(100) == b""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", link.port))
    link.heal()
    assert redis.Redis.from_url(link.url).ping()


def test_a_failed_wait_shows_the_condition_and_its_last_value():
    with pytest.raises(AssertionError, match=r"lambda: 1 - 1.*last gave 0"):
        wait_for(lambda: 1 - 1, timeout=0)


def test_a_frozen_server_does_not_outlive_a_run_that_is_killed(project):
    source = """if True:
        import time
        from tests.support import Redis
        server = Redis().start()
        server.freeze()
        print(server.process.pid, server.folder, "frozen")
        time.sleep(300)
    """
    del project.env["WHEEL_TEST_RUN_FOLDER"]
    run = project.spawn(sys.executable, "-c", source, env={"PYTHONPATH": str(Path(__file__).parents[2])})
    pid, folder, _ = run.wait_for_log("frozen").log.split()
    server = psutil.Process(int(pid))
    run.signal(signal.SIGKILL)
    wait_for(lambda: not is_alive(server) and not Path(folder).exists())


@pytest.mark.soak
@pytest.mark.parametrize("server_class", [mysql_family(), PostgreSQL, Redis, RabbitMQ, ZooKeeper])
def test_a_server_listens_on_loopback_only_and_comes_back_from_anything(server_class):
    with server_class() as server:
        processes = [psutil.Process(server.process.pid), *server.process.children()]
        sockets = [each for process in processes if is_alive(process) for each in process.net_connections()]
        addresses = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}
        assert addresses == {"127.0.0.1"}
        server.freeze()
        server.restart()
        server.kill()
        assert not server.running
        server.start()
        (server.data / "marker").touch()
        server.restart(wipe=True)
        assert server.running
        assert not (server.data / "marker").exists()


@pytest.mark.soak
def test_an_ensemble_elects_another_leader():
    with Ensemble() as ensemble:
        first = ensemble.leader()
        first.kill()
        assert ensemble.leader() is not first
        first.start()
        assert first.mode() == "follower"
