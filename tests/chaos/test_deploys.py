"""A short run of deploys. `python -m benchmarks chaos --only deploys` is the long one, beside plain Celery."""

import pytest

from tests.chaos.deploys import deploys


@pytest.mark.parametrize("broker", ["redis", pytest.param("rabbitmq", marks=pytest.mark.soak)])
def test_warm_restarts_under_load_lose_and_repeat_nothing(request, project, mariadb_url, broker):
    counts = deploys(project, request.getfixturevalue(f"{broker}_url"), mariadb_url, restarts=12, tasks=3000)

    assert counts.pop("expected") > 3000
    assert {what: count for what, count in counts.items() if count} == {}
