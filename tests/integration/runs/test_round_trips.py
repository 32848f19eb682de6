"""How often the calls that a web request makes wait for the database."""

import pytest


@pytest.mark.parametrize("server", ["mariadb_url", "postgresql_url"])
def test_the_common_calls_take_few_round_trips(request, client, proxy, server):
    link = proxy(request.getfixturevalue(server))
    wheel = client(link.url)
    wheel.workflows.put("f", {"a": {"task": "echo"}, "b": {"task": "echo", "needs": ["a"]}})

    def fewest(call, prepare=str):
        """The fewest of several tries, since every few seconds one call also renews the process's lease."""
        counts = []
        for number in range(4):
            given, before = prepare(number), link.round_trips
            call(given)
            counts.append(link.round_trips - before)
        return min(counts)

    def delay(number):
        return wheel.delay(wheel.echo, after=60, key=f"cancelled {number}")

    assert {
        "pause": fewest(
            wheel.schedules.pause, lambda number: wheel.schedules.put(str(number), "echo", 60).name
        ),
        "cancel by id": fewest(lambda run: wheel.cancel(run.id), delay),
        "cancel by key": fewest(lambda run: wheel.cancel(key=run.key), delay),
        "start": fewest(lambda _: wheel.workflows.start("f")),
        "start with a key": fewest(lambda key: wheel.workflows.start("f", key=key)),
        "delay": fewest(lambda _: wheel.delay(wheel.echo, after=60)),
        "delay with a key": fewest(lambda key: wheel.delay(wheel.echo, after=60, key=key)),
    } == {
        "pause": 2,
        "cancel by id": 2,
        "cancel by key": 2,
        "start": 2,
        "start with a key": 3,
        "delay": 1,
        "delay with a key": 3 if server == "mariadb_url" else 2,
    }
