"""`celery wheel apply` and `export`."""

import json
import math
from datetime import date, datetime, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest
import yaml
from celery.schedules import crontab, solar
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from celery_wheel import cron, every, once
from celery_wheel.contrib import files
from celery_wheel.contrib.files.document import parse
from celery_wheel.schedules.drafting import Drafter

TASK = "shop.report"
NEW_YEAR = datetime(2040, 1, 1, tzinfo=timezone.utc)
SAMPLES = {
    "yaml": """\
schedules:
  café:
    task: shop.report
    cron: 0  9 * * MON-FRI
    tz: Asia/Tokyo
    args: [1, "é"]
  poll:
    task: shop.report
    every: 1h30m
    start_at: 2040-01-01T00:00:00Z
""",
    "toml": """\
[schedules."café"]
task = "shop.report"
cron = "0 9 * * mon-fri"
tz = "Asia/Tokyo"
args = [1, "é"]

[schedules.poll]
task = "shop.report"
schedule = 5400
start_at = 2040-01-01T01:00:00+01:00
""",
    "json": """\
{"schedules": [
\t{"name": "café", "task": "shop.report", "schedule": {"cron": "0 9 * * mon-fri"}, "tz": "Asia/Tokyo",
\t"args": [1, "é"]},
\t{"name": "poll", "task": "shop.report", "every": "90 minutes", "start_at": "2040-01-01T00:00Z"}
]}
""",
}


@pytest.fixture
def apply(command):
    def apply(text, *options, name="s.yaml", code=0):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return command("apply", name, *options, code=code)

    return apply


def listing(*names, top=""):
    return f"{top}\nschedules:\n" + "".join(f"  {name}: {{task: shop.report, every: 5m}}\n" for name in names)


def one(*lines):
    return "schedules:\n  a:\n    task: shop.report\n" + "".join(f"    {line}\n" for line in lines)


def stored(wheel):
    return [schedule.name for schedule in wheel.schedules.list()]


@pytest.mark.parametrize("format", files.FORMATS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_every_format_means_the_same_however_it_is_saved(wheel, apply, format, encoding, newline):
    apply(SAMPLES[format].replace("\n", newline).encode(encoding), "--group", "g", name=f"s.{format}")
    expected = {
        "café": {"task": TASK, "schedule": cron("0 9 * * mon-fri", "Asia/Tokyo"), "args": [1, "é"]},
        "poll": {"task": TASK, "schedule": every("1h30m"), "start_at": NEW_YEAR},
    }
    assert len(wheel.schedules.sync("g", expected).unchanged) == 2


def test_unquoted_yaml_stays_what_was_typed(wheel, apply):
    text = """\
x-daily: &daily {task: shop.report, cron: "@daily", retries: 1}
schedules:
  007:
    <<: *daily
    retries: "2"
    description: 1.10
    paused: yes
    args: [12:30, 2030-01-31, 1.5, -3, ~, true, "no", !!str 010]
    kwargs: {on: 1, name: 5}
  no: {task: shop.report, once: 2040-01-01 09:00:00, tz: Asia/Tokyo}
  z: {task: shop.report, every: 1d, start_at: 2040-01-01 09:00, tz: Asia/Tokyo}
"""
    apply(text)
    first, second, third = wheel.schedules.list()
    assert (first.name, first.policy.retries, first.policy.description, first.paused) == (
        "007",
        2,
        "1.10",
        True,
    )
    assert first.args == ["12:30", "2030-01-31", 1.5, -3, None, True, "no", "010"]
    assert first.kwargs == {"on": 1, "name": 5}
    assert (second.name, second.next_run_at, third.next_run_at) == ("no", NEW_YEAR, NEW_YEAR)


BOMB = "x-0: &a0 [lol]\n" + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))
REFUSED = [
    ("yaml", one("cron: */5 * * * *"), "s.yaml:4: This is not valid YAML", "begins with * in quotes"),
    ("yaml", one("cron: * * * * *"), "s.yaml:4", "in quotes"),
    ("yaml", one("cron: @daily"), "s.yaml:4", "in quotes"),
    ("yaml", one("cron: 0 0 30 2 *"), "s.yaml:4: Schedule 'a'", "cron"),
    ("yaml", one("schedule: 0 9 * * *"), "s.yaml:4", "under the key cron"),
    ("yaml", "schedules:\n\ta: 1", "s.yaml:2", "not tabs"),
    ("yaml", one("every: 1:30"), "s.yaml:4", "'1:30', which is not a duration"),
    (
        "yaml",
        one("every: 5", "kwargs: {dry_run: no}"),
        "s.yaml:5: Schedule 'a': kwargs.dry_run is no",
        '"no" or false',
    ),
    ("yaml", one("every: 5", "kwargs: {paused: no}"), "s.yaml:5", '"no" or false'),
    ("yaml", one("every: 5", "args: [01234]"), "s.yaml:5", '"01234"'),
    ("yaml", one("every: 5", "args: [!!python/name:os.getcwd ]"), "s.yaml:5", "tags are not read"),
    ("yaml", one("once: 2040-01-01 09:00:00"), "s.yaml:4", "no time zone"),
    ("yaml", one("every: 5", "end_at: 2040-01-01"), "s.yaml:5", "date and time"),
    (
        "yaml",
        one("cron: 0 9 * * *", "tz: Europe/Paris", "end_at: 2030-10-27 02:30"),
        "s.yaml:6",
        "skip or repeat",
    ),
    ("yaml", one("every: 5", "every: 6"), "s.yaml:5: Schedule 'a': every is given twice", ""),
    ("yaml", one("every: 5", "schedule: 6"), "s.yaml:4", "both"),
    ("yaml", one(), "s.yaml:2", "exactly one of cron"),
    ("yaml", listing("a", "b", "a"), "s.yaml:5: Schedule 'a' is given twice", ""),
    (
        "yaml",
        "schedules:\n" + "- {name: a, task: shop.report, every: 5}\n" * 2,
        "s.yaml:3: Schedule 'a'",
        "twice",
    ),
    ("yaml", "schedules:\n- {task: shop.report, every: 5}", "s.yaml:2: Schedule number 1 needs a name", ""),
    ("yaml", listing("a") + "---\n" + listing("b"), "second document", ""),
    ("yaml", "schedule: {}", "s.yaml:1", "Did you mean 'schedules'"),
    ("yaml", "schedules:\n", "s.yaml:1", "write {}"),
    ("yaml", "", "must be a mapping", ""),
    ("yaml", "group: g", "lacks the key schedules", ""),
    ("yaml", "group: g\n" + one("every: 5", "group: h"), "s.yaml:6", "the file's is 'g'"),
    ("yaml", "schedules: &a [*a]", "s.yaml:1", "no &a ends before it"),
    ("yaml", BOMB, "aliases stand for over", ""),
    ("yaml", "[" * 200, "nested more than 100", ""),
    ("yaml", "[" * 100_000, "s.yaml:1", "nest"),
    ("yaml", "a: 1\nb: \x07", "s.yaml:2", "control character"),
    ("yaml", SAMPLES["yaml"].encode("cp1252"), "s.yaml:2", "Save the file as UTF-8"),
    (
        "json",
        '{"schedules": {"a": {"every": 1, "every": 2}}}',
        "s.json: Schedule 'a': every is given twice",
        "",
    ),
    ("json", '{"schedules": {"a": {}, "a": {}}}', "Schedule 'a' is given twice", ""),
    ("json", '{\n"schedules": {,}}', "s.json:2: This is not valid JSON", ""),
    ("json", "[" * 100_000, "nested too deeply", ""),
    ("toml", "[schedules.a]\n[schedules.a]", "s.toml:2", "twice"),
    ("toml", "[schedules.a]\nevery = 1\nevery = 2\n", "s.toml:3", "every is given twice"),
    ("toml", '[schedules.a]\ntask = "shop.report"\nonce = 2040-01-01', "Schedule 'a'", "date and time"),
    ("toml", "a = " + "[" * 100_000, "nested too deeply", ""),
    ("toml", "group =\xa0'g'", "s.toml:1", "no-break space"),
    ("json", '{"schedules": {},\n}', "s.json:", "comma"),
    ("ini", "", "give --format", ""),
]


@pytest.mark.parametrize(("suffix", "text", "where", "why"), REFUSED, ids=range(len(REFUSED)))
def test_a_bad_file_is_refused_in_one_line(apply, suffix, text, where, why):
    (line,) = apply(text, name=f"s.{suffix}", code=1).stderr.splitlines()
    assert where in line
    assert why in line


def test_all_problems_are_reported_and_nothing_is_applied(wheel, apply):
    text = (
        listing("good")
        + "  b:\n    task: shop.reprot\n    every: 5\n  c:\n    task: shop.report\n    evrey: 5\n"
    )
    first, second = apply(text, code=1).stderr.splitlines()
    assert "s.yaml:5: Schedule 'b': the app has no task 'shop.reprot'. Did you mean 'shop.report'?" in first
    assert second == "s.yaml:9: Schedule 'c': there is no keyword 'evrey'. Did you mean 'every'?"
    assert stored(wheel) == []
    many = listing(*range(500)).replace("5m", "soon")
    assert apply(many, code=1).stderr.splitlines()[20:] == ["s.yaml: These are only the first 20 problems."]


def test_a_dry_run_shows_the_difference_and_changes_nothing(wheel, apply):
    apply(listing("edited", "gone", "kept"))
    before = wheel.schedules.list()
    text = listing("edited", "kept", "new").replace("5m", "1h, args: [1]", 1)
    assert apply(text, "--dry-run", "--prune").stdout.splitlines() == [
        "+ new: shop.report, Every 5 minutes",
        "~ edited",
        '    every: "5m" -> "1h"',
        "    args: (unset) -> [1]",
        "- gone",
        "Dry run, so nothing was changed. There would be 1 created, 1 updated, 1 unchanged, 1 deleted.",
    ]
    assert wheel.schedules.list() == before
    answer = json.loads(apply(text, "--json").stdout)
    assert (answer["group"], answer["created"], answer["deleted"]) == ("file:s.yaml", ["new"], [])
    assert answer["differences"]["edited"]["every"] == {"old": "5m", "new": "1h"}


def test_pruning_spares_other_files_of_the_same_name_and_the_api(wheel, apply):
    wheel.schedules.put("api", TASK, 5)
    apply(listing("a1", "a2"), name="a/s.yaml")
    apply(listing("b1"), "--prune", name="b/s.yaml")
    apply(listing("a1"), "--prune", name="b/../a/s.yaml")
    assert stored(wheel) == ["a1", "api", "b1"]


def test_a_renamed_file_must_adopt_its_schedules_which_keep_their_state(wheel, apply):
    apply(listing("a"))
    due_at = wheel.schedules.get("a").next_run_at
    assert "belongs to the group 'file:s.yaml'" in apply(listing("a"), name="new.yaml", code=1).stderr
    apply(listing("a", top="group: shop"), "--adopt", name="new.yaml")
    assert "1 unchanged" in apply(listing("a", top="group: shop"), name="newer.yaml").stdout
    assert wheel.schedules.get("a").next_run_at == due_at


def test_stdin_forms_no_group_unless_it_is_given_one(wheel, command):
    assert "forms no group" in command("apply", "-", "--prune", input=listing("a"), code=1).stderr
    command("schedules", "sync", "g", "-", input=listing("a", "b"))
    command("schedules", "sync", "g", "-", input=listing("b"))
    assert (
        "Remove one"
        in command("schedules", "sync", "g", "-", input=listing("c", top="group: h"), code=1).stderr
    )
    assert stored(wheel) == ["b"]


@pytest.mark.parametrize("format", files.FORMATS)
def test_what_is_exported_applies_as_it_was(wheel, command, make_wheel, tmp_path, format):
    args = [
        NEW_YEAR,
        date(2040, 1, 2),
        Decimal("1.10"),
        b"\xff",
        UUID(int=1),
        None,
        math.inf,
        1e-7,
        1e22,
        2**70,
    ]
    kwargs = {
        "z": {"b": None, "a": []},
        "no": "no",
        "": "010",
        "<<": "\x7f\x85\u2028😀\n\t\"'\\",
        "k" * 2000: {},
    }
    policies = {"missed": "all", "deadline": 0.5, "priority": 0, "end_at": NEW_YEAR, "description": "1.10"}
    wheel.schedules.put("*: a.b #", TASK, cron("*/5 * * * *"), args=args, kwargs=kwargs, **policies)
    wheel.schedules.put("007", TASK, crontab(0, 9, "sat"), group="no", paused=True, options={"queue": "q"})
    wheel.schedules.put("once", "other.task", once(NEW_YEAR), external=True)
    wheel.schedules.put("rest", TASK, every(0.25, after_finish=True))
    wheel.schedules.put("round", TASK, 3600, relative=True, start_at=NEW_YEAR)
    wheel.schedules.put("sun", TASK, solar("sunset", 48.85, 2.35))
    command("export", f"out.{format}")
    assert "0 created, 0 updated, 6 unchanged" in command("apply", f"out.{format}").stdout

    other = make_wheel(f"sqlite:///{tmp_path}/other.sqlite3")
    command("apply", f"out.{format}", app=other.app)
    assert [one.to_dict() for one in other.schedules.list()] == [
        one.to_dict() for one in wheel.schedules.list()
    ]
    assert other.schedules.get("*: a.b #").args == args


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(name=st.text(min_size=1), value=VALUES)
@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
def test_any_value_is_read_as_it_was_written(name, value):
    entries = {name: {"args": [value]}}
    for format in files.FORMATS:
        text = files.write_file({"schedules": entries}, format, "g")
        assert json.dumps(parse(text.encode(), format)["schedules"]) == json.dumps(entries)


def test_an_export_says_what_it_leaves_out(wheel, command):
    in_code = Drafter(wheel.context).draft({"name": "code", "task": TASK, "schedule": 5}, from_code=True)
    wheel.schedules.apply([in_code])
    wheel.schedules.put("over", TASK, 5, end_at=datetime(2020, 1, 1, tzinfo=timezone.utc))
    result = command("export")
    assert yaml.safe_load(result.stdout) == {"group": False, "schedules": {}}
    assert "1 schedule: defined in code" in result.stderr
    assert "1 schedule: finished" in result.stderr
    assert list(json.loads(command("export", "--state", "finished", "--json").stdout)["schedules"]) == [
        "over"
    ]


def test_only_an_export_of_a_whole_group_can_prune_it(wheel, apply, command):
    apply(listing("a1", "b1"))
    assert yaml.safe_load(command("export").stdout)["group"] == "file:s.yaml"
    command("export", "part.yaml", "--prefix", "a")
    assert "forms no group" in command("apply", "part.yaml", "--prune", code=1).stderr
    assert stored(wheel) == ["a1", "b1"]
