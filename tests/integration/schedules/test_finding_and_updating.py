"""Searches by any part of a name, and `schedules.update`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from celery_wheel import ConflictError, InvalidError, NotFoundError, cron
from celery_wheel.runs.searching import search_runs


@pytest.fixture
def anywhere(make_wheel, database_url):
    return make_wheel(database_url)


def every_page(wheel, **search):
    pages = [search_runs(wheel.context, **search)]
    while pages[-1].next:
        pages.append(search_runs(wheel.context, **search, after=pages[-1].next))
    return pages


def test_a_search_finds_each_run_once_however_little_a_page_reads(anywhere):
    wheel, keys = anywhere, ["Été", *(f"{'ÉTÉ' if n % 3 else 'hiver'}_{n}%" for n in range(40))]
    # All are due at one instant, so only their ids order them.
    wheel.delay_many(
        ({"signature": wheel.app.signature("shop.report"), "key": key} for key in keys), after="1h"
    )
    for key in keys[1::2]:
        wheel.cancel(key=key)
    for most_read, limit in ((4, 100), (1000, 3), (5, 2)):
        pages = every_page(wheel, text="Été", most_read=most_read, limit=limit)
        assert sorted(run.key for page in pages for run in page) == sorted(
            k for k in keys if "hiver" not in k
        )
        assert (pages[0][0].key, len(pages) > 3) == ("Été", True)

    def found(text, state=None):
        return len(search_runs(wheel.context, text=text, state=state))

    assert [found("P.REP"), found("report", "cancelled"), found("r_3%"), found("_%")] == [41, 20, 1, 0]
    assert found(wheel.runs.list(key="Été")[0].id) == 1
    with pytest.raises(InvalidError, match="earlier page"):
        search_runs(wheel.context, text="a", after="1~2~3")


def test_a_replay_passes_over_a_run_that_has_changed_since_it_was_read(wheel):
    id = wheel.delay(wheel.app.signature("shop.report"), after="1h").id
    wheel.cancel(id)
    seen = wheel.runs.get(id)
    assert wheel.runs.replay_many([seen]) == 1
    wheel.cancel(id)
    assert [wheel.runs.replay_many([one]) for one in (seen, wheel.runs.get(id))] == [0, 1]


def test_schedules_are_found_in_any_case_beyond_ascii(anywhere):
    for name in ("ÉCHÉANCE", "Échéance 2", "echeance"):
        anywhere.schedules.put(name, "shop.report", 60)
    assert [one.name for one in anywhere.schedules.list(contains="échéance")] == ["ÉCHÉANCE", "Échéance 2"]


def test_an_update_changes_only_what_it_names(wheel):
    calendar = cron("0 9 * * *", tz="Asia/Tokyo")
    wheel.schedules.put("a", "shop.digest", calendar, args=[7], retries=2, timeout=5, group="g")
    before = wheel.schedules.pause("a", "why").to_dict()
    after = wheel.schedules.update("a", jitter=60, timeout=None)
    del before["timeout"]
    assert (after.to_dict(), after.note) == (before | {"jitter": 60}, "why")
    assert wheel.schedules.update("a", tz="UTC", group="h").calendar == cron("0 9 * * *", tz="UTC")
    assert wheel.schedules.get("a").group == "h"
    wheel.schedules.update("a", exclude=["weekends"])
    assert wheel.schedules.update("a", schedule=calendar).to_dict()["schedule"]["exclude"] == ["weekends"]
    assert wheel.schedules.update("a", exclude=None).calendar == calendar
    for wrong in ({"args": []}, {"jiter": 1}, {"overlap": "skp"}, {"schedule": None}):
        with pytest.raises(InvalidError):
            wheel.schedules.update("a", **wrong)
    with pytest.raises(NotFoundError):
        wheel.schedules.update("b", jitter=1)


def test_updates_at_once_lose_nothing_and_only_one_may_use_a_version(anywhere):
    schedules = anywhere.schedules
    schedules.put("a", "shop.report", 60)
    names = ("retries", "max_runs", "shards", "jitter", "timeout", "deadline")

    def update(name, **condition):
        try:
            return schedules.update("a", **{name: 3 + len(condition)}, **condition)
        except ConflictError:
            return None

    with ThreadPoolExecutor(len(names)) as threads:
        assert all(threads.map(update, names))
        read = schedules.get("a")
        assert {getattr(read.policy, name) for name in names} == {3}
        assert sum(map(bool, threads.map(lambda name: update(name, if_version=read.version), names))) == 1

    read = schedules.get("a")
    schedules.delete("a", if_version=read.version)
    assert schedules.put(**read.to_dict()).version != read.version
