"""Each scenario gives the same starts, results, signals and events with `wheel_url` as on plain Celery."""

import re
from collections import defaultdict

import celery
import pytest

from tests.differential.differences import DIFFERENCES, GAVE_BACK, assert_alike, mismatches
from tests.differential.scenarios import SCENARIOS
from tests.differential.sides import ROOT, WAYS, start_workers

DJANGO_RESULTS = """
import django
from django.conf import settings
from django.core.management import call_command

database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "results.sqlite3"}
database["OPTIONS"] = {"timeout": 60, "transaction_mode": "IMMEDIATE"}
settings.configure(INSTALLED_APPS=["django_celery_results"], DATABASES={"default": database}, USE_TZ=True)
django.setup()
"""

# For each set-up: the worker's arguments, the settings, and what it lacks of what scenarios may need.
SETUPS = {
    "prefork": (["--concurrency=4"], {}, set()),
    "recycling": (["--concurrency=4", "--max-tasks-per-child=3"], {}, set()),
    "autoscaling": (["--autoscale=6,2"], {}, set()),
    "threads": (["--pool=threads", "--concurrency=8"], {}, {"prefork"}),
    "gevent": (["--pool=gevent", "--concurrency=50"], {}, {"prefork"}),
    "solo": (["--pool=solo"], {}, {"prefork", "commands while busy"}),
    "no prefetch": (["--concurrency=4", "--prefetch-multiplier=1"], {"task_acks_late": True}, set()),
    "protocol 1": (["--concurrency=4"], {"task_protocol": 1}, {"protocol 2"}),
    "django-celery-results": (
        ["--concurrency=4"],
        {"result_backend": "django-db", "result_extended": True},
        set(),
    ),
}


def offered():
    features = {"prefork", "protocol 2", "json results", "commands while busy"}
    return features | ({"celery 5.7"} if celery.VERSION >= (5, 7) else set())


@pytest.mark.parametrize("broker", [pytest.param("redis", marks=pytest.mark.oldest), "rabbitmq"])
@pytest.mark.parametrize(
    "setup", [pytest.param(name, marks=[] if name == "prefork" else pytest.mark.soak) for name in SETUPS]
)
def test_tasks_behave_as_on_plain_celery(sides, broker, setup):
    arguments, settings, lacking = SETUPS[setup]
    uses_django = setup == "django-celery-results"
    plain, ours = both = sides(broker, DJANGO_RESULTS if uses_django else "", **settings)
    for side in both if uses_django else ():
        side.project.python("call_command('migrate', verbosity=0)")
    running = start_workers(both, *arguments)

    played, producers = set(), []
    for way in WAYS:
        features = (offered() - lacking) | (set() if way == "at_once" else {"countdown"})
        names = [name for name, needs in SCENARIOS.items() if needs <= features]
        for side in both if way == "at_once" else ():
            # Tasks that fill the slots would keep the countdowns in the broker until they were due.
            side.project.wait_for_journal("start", count=20)
        producers += [side.play(way, names) for side in both]
        played |= {f"{way}.{name}" for name in names}
    for producer in producers:
        assert producer.wait(200) == 0, producer.tail()
    for side, worker in running:
        side.finish(worker)

    expected = plain.observations()
    assert played <= set(expected)
    assert_alike(expected, ours.observations())
    assert len(ours.runs(state="succeeded")) > len(SCENARIOS) / 2, "The countdowns were not stored."


def test_a_repeated_start_is_a_mismatch():
    start = {"event": "start"}
    plain, ours = defaultdict(list, a=[start], b=[start]), defaultdict(list, a=[start], b=[start, start])
    assert mismatches(plain, ours) == {"b": ['+ {"event": "start"}']}


def test_a_message_may_be_received_again_only_if_the_worker_gave_runs_back():
    received = {"event": "signal", "name": "task_received"}
    plain, ours = (
        {"a": [received], "b": [received]},
        {"a": [received, received, GAVE_BACK], "b": [received] * 2},
    )
    assert list(mismatches(plain, ours)) == ["b"]


@pytest.mark.parametrize(("receipts", "is_alike"), [(1, False), (2, True)])
def test_a_first_start_may_be_marked_redelivered_only_after_a_second_receipt(receipts, is_alike):
    received = {"event": "signal", "name": "task_received"}
    plain = defaultdict(list, a=[received, {"event": "start", "redelivered": False}])
    ours = defaultdict(list, a=[*[received] * receipts, {"event": "start", "redelivered": True}])
    assert (not mismatches(plain, ours)) is is_alike


def test_the_docs_list_the_same_differences():
    text = (ROOT / "docs" / "differences.md").read_text().partition("\n## Workers")[2].partition("\n## ")[0]
    assert re.findall(r"^\| \*\*(.+?)\.?\*\*", text, re.MULTILINE) == list(DIFFERENCES)
