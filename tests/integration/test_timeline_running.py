"""A timeline that runs what it sends."""

import pytest
from celery import Celery, chord
from celery.exceptions import Reject

from celery_wheel import Wheel, current_run
from celery_wheel.testing import Timeline


@pytest.fixture(params=[1, 2], ids=["protocol 1", "protocol 2"])
def wheel(request):
    app = Celery("shop", set_as_current=False, namespace="CELERY")
    app.config_from_object(
        {
            "CELERY_TASK_ALWAYS_EAGER": True,
            "CELERY_RESULT_EXPIRES": None,
            "CELERY_TASK_PROTOCOL": request.param,
        }
    )

    @app.task(name="double", shared=False)
    def double(number=1):
        return 2 * number

    @app.task(name="total", shared=False)
    def total(numbers):
        return sum(numbers)

    @app.task(name="of_steps", shared=False)
    def of_steps():
        return current_run().results

    @app.task(name="fail", shared=False)
    def fail():
        raise ValueError("no good")

    @app.task(name="retry", bind=True, shared=False)
    def retry(self):
        if self.request.retries < 2:
            raise self.retry(countdown=[1, 3600][self.request.retries])

    @app.task(name="requeue", bind=True, acks_late=True, shared=False)
    def requeue(self):
        if not self.request.delivery_info["redelivered"]:
            raise Reject(requeue=True)

    return Wheel(app)


@pytest.fixture
def timeline(wheel, closing):
    return closing(Timeline(wheel.app, "2031-01-10 12:00"))


def times(sent):
    return [f"{task.at:%H:%M:%S}" for task in sent]


def test_retries_of_a_policy_back_off_until_they_are_used_up(wheel, timeline):
    run = wheel.delay(wheel.app.signature("fail"), after="1m", retries=2, backoff="1m")
    assert times(timeline.advance("1h", run=True)) == ["12:01:00", "12:02:00", "12:04:00"]
    assert (wheel.runs.get(run.id).state, wheel.runs.get(run.id).error) == ("failed", "ValueError: no good")


def test_a_tasks_own_retries_and_requeue_take_their_course(wheel, timeline):
    runs = [wheel.delay(wheel.app.signature(task), after="1d") for task in ("retry", "requeue")]
    sent = timeline.advance("2d", run=True)
    assert times(one for one in sent if one.task == "retry") == ["12:00:00", "12:00:01", "13:00:01"]
    assert times(one for one in sent if one.task == "requeue") == ["12:00:00", "12:00:00"]
    assert [wheel.runs.get(run.id).state for run in runs] == ["succeeded", "succeeded"]


@pytest.mark.parametrize(
    ("overlap", "expected"),
    [("skip", ["12:01:00", "12:04:00", "12:07:00"]), ("queue", ["12:01:00", "12:03:30", "12:06:00"])],
)
def test_a_slow_task_meets_its_overlap_policy(wheel, timeline, overlap, expected):
    wheel.schedules.put("sync", "double", "1m", overlap=overlap)
    timeline.takes("double", "150s")
    assert times(timeline.advance("8m", run=True)) == expected


def test_failures_pause_a_schedule(wheel, timeline):
    wheel.schedules.put("broken", "fail", "1m", pause_after_failures=3)
    assert len(timeline.advance("1h", run=True)) == 3
    assert wheel.schedules.get("broken").paused


def test_a_workflow_runs_to_its_end(wheel, timeline):
    steps = {
        "first": {"task": "double", "args": [4]},
        "last": {"task": "of_steps", "needs": "first", "wait": "2h"},
    }
    wheel.workflows.put("flow", steps)
    run = wheel.workflows.start("flow")
    assert times(timeline.advance("1d", run=True)) == ["12:00:00", "14:00:00"]
    assert wheel.workflows.get_run(run.id).state == "succeeded"
    assert wheel.workflows.result(run.id, "last") == {"first": 8}


def test_what_the_test_sends_runs_at_the_next_move_and_eager_mode_comes_back(wheel):
    double, total = wheel.app.tasks["double"], wheel.app.tasks["total"]
    with Timeline(wheel.app) as timeline:
        result = chord([double.s(1), double.s(2).set(countdown=60)], total.s()).delay()
        assert not result.ready()
        timeline.advance("2m", run=True)
        assert result.get(timeout=1) == 6
    assert double.delay(4).get() == 8
