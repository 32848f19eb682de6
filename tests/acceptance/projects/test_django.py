import sys
import textwrap

import pytest
from sqlalchemy import create_engine, inspect

from celery_wheel.db.engine import parse_url
from tests.support import wait_for
from tests.support.django_project import database_setting, write_django

TASK = """
    from celery_wheel.contrib.django import wheel

    @app.task(name="note")
    def note(*args): ...
"""


def test_the_wheel_commits_and_rolls_back_with_atomic(project, database_url):
    write_django(project, database_url, TASK, CELERY_WHEEL_DJANGO_DATABASE="default").python(
        """
        from concurrent.futures import ThreadPoolExecutor
        from contextlib import suppress
        from celery.exceptions import Retry
        from celery_wheel import StoreError, WheelScheduler

        def committed():
            return ThreadPoolExecutor().submit(lambda: len(wheel.runs.list(state="waiting"))).result()

        # The tables are made inside a transaction that is then rolled back.
        with suppress(KeyError), transaction.atomic():
            wheel.delay(note.s(), after=60, key="first use")
            raise KeyError
        assert committed() == 0

        heartbeat = WheelScheduler(app).node.per_database[0].heartbeat
        heartbeat.able = True
        heartbeat.step()
        for rolls_back in (True, False):
            with suppress(KeyError), transaction.atomic():
                wheel.delay(note.s("100%"), after=60, key="kept")
                note.apply_async(countdown=60)
                wheel.delay(note.s(), after=60, key="cancelled")
                assert wheel.cancel(key="cancelled")
                wheel.schedules.put("100%s", "note", 60)
                assert (len(wheel.runs.list(state="waiting")), committed()) == (2, 0)
                if rolls_back:
                    raise KeyError
            assert (committed(), len(wheel.schedules.list())) == ((0, 0) if rolls_back else (2, 1))

        with transaction.atomic():
            assert wheel.cancel(key="kept")
            with suppress(StoreError):
                wheel.context.store.databases[0].execute(lambda sql: sql.exec_driver_sql("SELECT no_such"))
        assert committed() == 1

        wheel.workflows.put("review", {"approval": {"wait_for": "approved"}})
        id = wheel.workflows.start("review").id
        for rolls_back in (True, False):
            with suppress(KeyError), transaction.atomic():
                assert wheel.workflows.signal(id, "approved", "100%")
                assert not wheel.workflows.signal(id, "approved")
                if rolls_back:
                    raise KeyError
            assert wheel.workflows.get_run(id).state == ("running" if rolls_back else "succeeded")

        # A retry raises, which rolls back the block around it. So it goes by way of the broker.
        @app.task(name="again", bind=True)
        def again(self):
            with transaction.atomic():
                self.request.update(id="again", called_directly=False)
                raise self.retry(countdown=60, queue="retries")

        with suppress(Retry):
            again()
        with app.connection_for_read() as broker:
            assert broker.SimpleQueue("retries").get_nowait().headers["retries"] == 1
        """
    )


def test_djangos_tests_never_reach_the_real_database(project, database_url):
    write_django(project, database_url, TASK, CELERY_WHEEL_DJANGO_DATABASE="default")
    (project.folder / "test_shop.py").write_text(
        textwrap.dedent(
            """
            from django import test
            from celery_wheel import StoreError
            from celery_wheel.testing import Timeline
            from proj import app, note, wheel

            wheel.context.store  # Made while the settings still name the real database.

            class Isolated:
                def test_one(self):
                    self.assertEqual((len(wheel.runs.list()), len(wheel.schedules.list())), (0, 0))
                    wheel.delay(note.s(), after=60, key="k")
                    wheel.schedules.put("s", "note", 60)
                    self.assertEqual(len(wheel.runs.list(key="k")), 1)

                test_two = test_one

            class RolledBack(Isolated, test.TestCase):
                def test_timeline(self):
                    with Timeline(app) as timeline:
                        wheel.schedules.put("s", "note", 60)
                        self.assertEqual(len(timeline.advance(120)), 2)
                    self.test_one()

            class Flushed(Isolated, test.TransactionTestCase): ...

            class WithoutDatabase(test.SimpleTestCase):
                def test_blocked(self):
                    with self.assertRaisesMessage(StoreError, "not allowed"):
                        wheel.delay(note.s(), after=60)
            """
        )
    )

    done = project.execute(sys.executable, "-m", "django", "test", "test_shop", "--noinput")

    assert "Ran 6 tests" in done.stderr
    engine = create_engine(parse_url(database_url))
    assert inspect(engine).get_table_names() == []
    engine.dispose()


@pytest.mark.parametrize("installed", ["celery_wheel", "celery_wheel.contrib.django"])
def test_settings_alone_route_tasks_to_pools_and_migrate_makes_the_tables(project, sqlite_url, installed):
    write_django(
        project,
        sqlite_url,
        INSTALLED_APPS=["django.contrib.contenttypes", installed],
        CELERY_WHEEL_DJANGO_DATABASE="default",
        CELERY_WHEEL_POOLS={"billing": {"tasks": ["billing.*"]}},
    ).python(
        """
        app.send_task("billing.charge")
        assert app.connection().SimpleQueue("billing").qsize() == 1
        later = Celery("made after Django's setup", config_source="django.conf:settings", namespace="CELERY")
        later.finalize()
        later.send_task("billing.charge")
        assert app.connection().SimpleQueue("billing").qsize() == 2
        call_command("migrate")
        assert "celery_wheel_runs" in connection.introspection.table_names()
        """
    )


def test_system_checks_point_out_mistakes_and_error_pages_hide_the_url(project, sqlite_url):
    write_django(project, sqlite_url).python(
        """
        from django.core.checks import run_checks
        from django.test import override_settings
        from django.views.debug import SafeExceptionReporterFilter

        def found(**settings):
            with override_settings(**settings):
                app.conf.update(settings)
                problems = [f"{one.id} {one.msg}" for one in run_checks(tags=["celery_wheel"])]
                for name in settings:
                    del app.conf.changes[name]
            return " ".join(problems)

        url = "sqlite:///elsewhere"
        assert found() == found(CELERY_WHEEL_URL=url) == ""
        assert "Did you mean 'CELERY_WHEEL_URL'" in found(CELERY_WHEEL_ULR=url)
        assert "E001 wheel_url is not a URL" in found(CELERY_WHEEL_URL="nonsense")
        assert "Did you mean 'default'" in found(CELERY_WHEEL_DJANGO_DATABASE="defualt")
        assert "both set" in found(CELERY_WHEEL_DJANGO_DATABASE="default", CELERY_WHEEL_URL=url)
        assert "W002" in found(CELERY_WHEEL_URL=url, CELERY_BEAT_SCHEDULER="django")
        assert "W003" in found(CELERY_WHEEL_DJANGO_DATABASE="default")

        with override_settings(CELERY_WHEEL_URL=url):
            assert set(SafeExceptionReporterFilter().get_safe_settings()["CELERY_WHEEL_URL"]) == {"*"}
            app.conf = Celery().conf
            assert [one.id for one in run_checks(tags=["celery_wheel"])] == ["celery_wheel.W001"]
        """
    )


def test_beat_replaces_a_django_connection_that_the_server_has_dropped(project, mariadb_server, mariadb_url):
    source = """
        from celery.beat import BeatLazyFunc

        def connection_id():
            with connection.cursor() as cursor:
                cursor.execute("SELECT CONNECTION_ID()")
                record("asked", id=cursor.fetchone()[0])

        app.conf.beat_schedule = {"a": {"task": "note", "schedule": 0.2, "args": [BeatLazyFunc(connection_id)]}}
    """
    lasting = database_setting(mariadb_url) | {"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}
    write_django(
        project, mariadb_url, source, DATABASES={"default": lasting}, CELERY_WHEEL_DJANGO_DATABASE="default"
    )
    beat = project.beat()

    def kept_connection():
        """After a slow call the next is made on another thread, which has a connection of its own."""
        ids = [entry["id"] for entry in project.journal("asked")[-3:]]
        return ids.count(ids[0]) == 3 and ids[0] if ids else None

    kept = wait_for(kept_connection)
    mariadb_server.execute(f"KILL CONNECTION {kept}")

    beat.wait_until(lambda: project.journal("asked")[-1]["id"] != kept, what="a new connection")
