"""Workflows and shards, on real nodes and workers."""

import pytest
from celery import Celery

from celery_wheel import ConflictError, Wheel
from tests.support import PATIENT_CALLS, wait_for

TASKS = """
    from celery_wheel import Wheel, current_run

    @app.task(name="encode")
    def encode(video):
        record("encode", video=video)
        return {"file": f"{video}.mp4", "at": datetime.date(2030, 1, 2)}

    @app.task(name="review", bind=True)
    def review(self):
        if not self.request.retries:
            raise self.retry(countdown=0.6)
        return "approved"

    @app.task(name="publish")
    def publish(region, encode, results):
        run = current_run()
        record("publish", region=region, file=encode["file"], year=encode["at"].year, review=results["review"],
               same=run.results == results, input=run.input, about=[run.workflow, run.workflow_run, run.step])

    @app.task(name="shard")
    def shard():
        run = current_run()
        record("shard", shard=run.shard, shards=run.shards, schedule=run.schedule, step=run.step)
        if run.shard == 2 and not os.path.exists(f"tried {run.step}"):
            open(f"tried {run.step}", "w").close()
            raise ValueError("once")
        return run.shard * 10

    @app.task(name="total")
    def total(walk):
        return walk

    @app.task(name="odd")
    def odd(size=0):
        return "x" * size if size else object()

    @app.task(name="swap", bind=True)
    def swap(self):
        return self.replace(encode.s("swapped"))

    @app.task(name="hold")
    def hold():
        record("hold")
        while not os.path.exists("released"):
            time.sleep(0.02)

    Wheel(app).workflow("slow", {"first": {"task": hold}, "second": {"task": odd, "needs": ["first"]}})
    if app.conf.get("with_schedule"):
        app.conf.beat_schedule = {"often": {"workflow": "slow", "schedule": 0.3, "overlap": "skip"}}
"""


@pytest.fixture
def start(project, closing):
    def start(wheel_url, broker_url, **settings):
        settings |= {"wheel_url": wheel_url, "broker_url": broker_url, "wheel_delay_threshold": 0.5}
        settings |= PATIENT_CALLS
        project.write(TASKS, **settings)
        app = closing(Celery("proj", set_as_current=False))
        app.conf.update(settings)
        wheel = Wheel(app)
        wheel.workflows.list()
        project.beat()
        project.worker("--concurrency=2", wait=False)
        wheels.append(wheel)
        return wheel

    wheels = []
    yield start
    for wheel in wheels:
        wheel.context.store.close()


def put(wheel, name, **steps):
    wheel.workflows.put(name, {step: {**fields, "external": True} for step, fields in steps.items()})


def finished(wheel, run):
    return wait_for(lambda: (found := wheel.workflows.get_run(run.id)).is_finished and found)


def test_steps_get_input_and_results_and_shards_retry_one_by_one(project, start, mariadb_server, broker_url):
    wheel = start([mariadb_server.create_database() for _ in range(2)], broker_url)
    put(
        wheel,
        "release",
        publish={"task": "publish", "args": ["fr"], "needs": ["encode", "review"]},
        encode={"task": "encode"},
        review={"task": "review"},
    )
    put(
        wheel,
        "sweep",
        open={"task": "encode", "kwargs": {"video": 0}},
        walk={"task": "shard", "needs": ["open"], "shards": 4, "retries": 1, "backoff": 0},
        total={"task": "total", "needs": ["walk"], "wait": 0.3},
    )
    put(wheel, "odd", first={"task": "odd"}, second={"task": "odd", "needs": ["first"]})
    put(wheel, "unfit", first={"task": "odd", "args": [1]}, second={"task": "encode", "needs": ["first"]})
    put(wheel, "last", odd={"task": "odd"}, swap={"task": "swap"})
    last = wheel.workflows.start("last")
    input = {"video": 7, "region": "ignored", "long": "x" * 2000}
    release, sweep = wheel.workflows.start("release", input), wheel.workflows.start("sweep")
    odd, large = wheel.workflows.start("odd"), wheel.workflows.start("odd", {"size": 3_000_000})
    unfit = wheel.workflows.start("unfit")
    wheel.schedules.put("sharded", "shard", 3600, shards=3, retries=1, backoff=0, external=True)
    wheel.schedules.trigger("sharded")

    assert finished(wheel, release).state == "succeeded"
    (published,) = project.journal("publish")
    expected = {"region": "fr", "file": "7.mp4", "year": 2030, "review": "approved", "same": True}
    assert (
        published.items() >= {**expected, "input": input, "about": ["release", release.id, "publish"]}.items()
    )

    steps = finished(wheel, sweep).steps
    assert wheel.workflows.result(sweep.id, "total") == [0, 10, 20, 30]
    assert [run.attempt for run in wheel.workflows.step_runs(sweep.id, "walk")] == [0, 0, 1, 0]
    assert (steps["total"].started_at - steps["walk"].finished_at).total_seconds() >= 0.29

    assert "Step 'first' failed: Its result cannot be stored as JSON" in finished(wheel, odd).error
    assert "Step 'swap' failed: InvalidError: A step cannot replace itself" in finished(wheel, last).error
    with pytest.raises(ConflictError, match="Its result cannot be stored as JSON"):
        wheel.workflows.result(last.id, "odd")
    assert "takes 3,000,002 bytes, and the limit is 3,000,000" in finished(wheel, large).error
    assert "missing 1 required positional argument: 'video'" in finished(wheel, unfit).error

    wait_for(lambda: len(wheel.runs.list(schedule="sharded", state="succeeded")) == 3)
    told = [(one["shard"], one["shards"]) for one in project.journal("shard") if one["schedule"] == "sharded"]
    assert sorted(told) == [(0, 3), (1, 3), (2, 3), (2, 3)]


def test_a_schedule_in_code_starts_a_workflow_in_code_and_overlap_covers_all_of_it(
    project, start, postgresql_url, redis_url
):
    wheel = start(postgresql_url, redis_url, with_schedule=True, wheel_heartbeat_interval=0.5)
    project.wait_for_journal("hold")
    # This outlasts three heartbeats, after which a running run without a worker would be taken for lost.
    wait_for(lambda: wheel.schedules.get("often").stored.progress.skipped >= 8)
    (first,) = wheel.workflows.list_runs("slow")
    assert (first.schedule, wheel.runs.get(first.id).state) == ("often", "running")

    assert wheel.workflows.cancel(first.id).steps["second"].state == "skipped"
    assert wheel.runs.get(first.id).state == "cancelled"
    project.wait_for_journal("hold", 2)
    (project.folder / "released").touch()
    second = wheel.workflows.list_runs("slow")[-2]
    assert finished(wheel, second).state == wheel.runs.get(second.id).state == "succeeded"

    wheel.workflows.resume(first.id)
    # It waits its turn if the schedule has fired again meanwhile.
    wait_for(lambda: wheel.runs.get(first.id).state == "succeeded")
    assert finished(wheel, first).state == "succeeded"
