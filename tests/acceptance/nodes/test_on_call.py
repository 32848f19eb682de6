"""What a person on call is told by real nodes and a real worker."""

import json
from collections import Counter

from celery_wheel import Wheel
from tests.support import wait_for
from tests.support.recording import make_app
from tests.support.servers.http_service import reply, serving

APP = """
from celery_wheel import Wheel
from celery_wheel.signals import run_overdue

wheel = Wheel(app)

@app.task(name="charge")
def charge(card):
    raise ValueError(card)

@run_overdue.connect
def on_overdue(run, limit, **_):
    record("overdue", schedule=run.schedule, limit=limit)

app.conf.beat_schedule = {
    "report": {
        "task": "charge", "args": [0], "schedule": 1, "max_runs": 1, "start_within": 1, "options": {"queue": "nobody"}
    }
}
"""


def test_alerts_outlast_the_node_that_began_them(project, redis_url, mariadb_url, closing):
    service = closing(serving())
    service.answer(reply(503))
    project.write(
        APP,
        broker_url=redis_url,
        wheel_url=mariadb_url,
        wheel_heartbeat_interval=1,
        wheel_connections={"chat": {"base_url": service.url, "max_backoff": 1, "timeout": 3}},
        wheel_alerts={"connection": "chat", "path": "/hook", "every": 1},
    )
    wheel = Wheel(make_app(redis_url, wheel_url=mariadb_url))
    first = project.beat()
    project.wait_for_journal("overdue")
    first.wait_for_log("An alert could not be posted")
    first.kill()
    refused = len(service.requests)
    service.answer(reply())

    second = project.beat()
    project.worker(wait=False)
    wheel.delay_many([wheel.app.signature("charge", ["card-4242"])] * 100)

    def totals():
        by_id = {body["id"]: body for body in (json.loads(one.body) for one in service.requests[refused:])}
        return sum((Counter(body["counts"]) for body in by_id.values()), Counter())

    wait_for(lambda: totals() == {"overdue": 1, "failed": 100}, 120)
    assert not any(b"card-4242" in request.body for request in service.requests)
    assert [(one["schedule"], one["limit"]) for one in project.journal("overdue")] == [
        ("report", "start_within")
    ]
    assert [one.text for one in wheel.overview.concerns() if one.kind in ("overdue_runs", "failed_runs")] == [
        "1 run overdue by start_within or finish_within: report.",
        "100 runs failed in the last day: charge.",
    ]

    # The node stores its last sample as it leaves. The one that was killed may have stored its one run.
    assert second.stop() == 0
    assert sum(period.sent for period in wheel.overview.trend("1h")) in (100, 101)
    wheel.context.store.close()
