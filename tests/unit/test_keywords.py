"""One model of the keywords, and what follows from it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from celery_wheel.calendars import SPEC_KEYS
from celery_wheel.contrib.files.models import CalendarEntry, ScheduleEntry, StepEntry, file_schema
from celery_wheel.runs.rules.policy import RunKeywords, RunPolicy, read_run_policy
from celery_wheel.schedules.rules.keywords import KEYWORDS
from celery_wheel.schedules.rules.policy import Policy, PolicyKeywords, read_policy
from celery_wheel.workflows.rules.keywords import StepKeywords

ROOT = Path(__file__).parents[2]
# Each line that ends in "# no" must be rejected, and no other.
PROGRAM = """
from datetime import timedelta
from celery import Celery
from celery_wheel import Wheel, every

app = Celery()
wheel = Wheel(app)

@wheel.periodic(every("1h"), name="eu", args=["eu"], overlap="skip", jitter=timedelta(seconds=5))
@wheel.periodic(every("1h"), priority="high")
def sync(region: str) -> int:
    return len(region)

length: int = sync("eu")
text: str = sync("eu")  # no
sync(7)  # no
sync.delay(region="eu")
sync.delay(regoin="eu")  # no
wheel.periodic(60, overlap="skp")  # no

async def in_a_view() -> None:
    name: str = (await wheel.aio.schedules.put("a", sync, 60, overlap="skip")).name
    await wheel.aio.delay(sync, retrys=3)  # no
    count: int = await wheel.aio.workflows.start("a")  # no

wheel.periodic(60, retrys=3)  # no
wheel.periodic(60, group="a")  # no

wheel.schedules.put("a", sync, 60, overlap="skip", retries=3, timeout="5m", group=None)
wheel.schedules.put("a", sync, 60, overlap="skp")  # no
wheel.schedules.put("a", sync, 60, retrys=3)  # no
wheel.schedules.create("a", sync, 60, retries="3")  # no
wheel.schedules.update("a", jitter=60, end_at=None, if_version="1")
wheel.schedules.update("a", jiter=60)  # no

wheel.delay(sync.s("eu"), after="1h", retries=3, priority="low")
wheel.delay(sync.s("eu"), retrys=3)  # no
wheel.delay(sync.s("eu"), overlap="skip")  # no
wheel.delay_many([sync], after=5, priority="hihg")  # no

wheel.workflow("w", {"a": sync, "b": "x.y", "c": sync.s(), "d": {"task": sync, "needs": ["a"], "retries": 3}})
wheel.workflow("w", {"a": {"task": sync, "retrys": 3}})  # no
wheel.workflow("w", {"a": {"task": sync, "overlap": "skip"}})  # no
wheel.workflows.put("w", {"a": {"task": sync, "priority": "hihg"}})  # no
"""


@pytest.mark.parametrize(
    ("model", "keywords"),
    [
        (RunPolicy, RunKeywords.__annotations__),
        (Policy, PolicyKeywords.__annotations__),
        (StepEntry, StepKeywords.__annotations__),
        (CalendarEntry, SPEC_KEYS - {"custom"}),
        (ScheduleEntry, KEYWORDS | SPEC_KEYS - {"custom"}),
    ],
)
def test_a_model_has_the_keywords_that_callers_may_give_and_says_what_each_does(model, keywords):
    assert set(model.model_fields) == set(keywords)
    assert all(field.description for field in model.model_fields.values())


def test_a_policy_is_stored_as_the_released_version_stored_it():
    policy = Policy(description="a", shards=2, overlap="skip", jitter="1m", timeout=5, retries=1)
    stored = '{"retries":1,"timeout":5.0,"overlap":"skip","jitter":60.0,"shards":2,"description":"a"}'
    assert (policy.to_text(), Policy().to_text()) == (stored, "{}")


def test_a_later_versions_keyword_stops_a_schedule_but_not_the_retries_of_its_runs():
    stored = '{"retries":2,"not_yet_invented":["weekends"]}'
    assert read_run_policy(stored).retries == 2
    with pytest.raises(ValueError, match="not_yet_invented"):
        read_policy(stored)


def test_the_schema_takes_the_manuals_files_and_refuses_mistakes():
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(file_schema())))
    validator.check_schema(validator.schema)
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("files.md", "workflows.md"))
    files = [yaml.safe_load(text) for text in re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL)]
    files = [one for one in files if "schedules" in one or "workflows" in one]
    assert files
    for one in files:
        validator.validate(one | {"x-anchors": 1, "$schema": "here"})
    for mistake in ({"overlap": "skp"}, {"retrys": 3}, {"retries": -1}, {"priority": "hihg"}, {"args": 1}):
        assert not validator.is_valid({"schedules": {"a": {"task": "t", "every": "1h", **mistake}}})
    assert not validator.is_valid({"workflows": {"w": {"steps": {"a": {"task": "t", "overlap": "skip"}}}}})


@pytest.mark.timeout(600)
def test_mypy_rejects_wrong_keywords_and_keeps_a_tasks_signature(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    rejected = {int(line) for line in re.findall(r"program\.py:(\d+): error", output)}
    wrong = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# no")}
    assert rejected == wrong, output
