import pytest
from celery import Celery

from celery_wheel import ConfigError
from celery_wheel.pools.rules.commands import command_prefix, restart_delay_s, worker_arguments
from celery_wheel.settings import read_settings
from celery_wheel.settings.pools import Pool, pool_of_task, pool_queues


def read(pools):
    app = Celery(set_as_current=False)
    app.conf.update(wheel_url="sqlite://", wheel_pools=pools)
    return read_settings(app).pools


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        ({"concurency": 2}, "wheel_pools.a.concurency: there is no such name. Did you mean 'concurrency'?"),
        ({"priority": "hihg"}, "'hihg' is not a priority"),
        ({"concurrency": 0}, "greater than or equal to 1"),
        ({"concurrency": True}, "give a whole number"),
        ({"concurrency": 2, "autoscale": (1, 3)}, "Keep one"),
        ({"autoscale": (8, 2)}, "write (2, 8)"),
        ({"time_limit": 5, "soft_time_limit": "1m"}, "never be reached"),
        ({"memory_limit": 512}, "Give a unit"),
        ({"cpu_threshold": 0.8}, "write 80"),
        ({"memory_threshold": "120%"}, "less than or equal to 100"),
        ({"pool": "threads", "time_limit": 5}, "time_limit has no effect in a threads pool"),
        ({"pool": "solo", "concurrency": 2}, "one task at a time"),
        ({"pool": "prefrok"}, "Did you mean 'prefork'?"),
        ({"queue": "a,b"}, "cannot name a queue"),
        ({"prefix": "bwrap 'open"}, "No closing quotation"),
        ({"image": "--privileged"}, "wheel_pools.a.image"),
        ({"engine": "podman"}, "image is not set"),
    ],
)
def test_a_wrong_key_is_refused_with_its_mend(pool, expected):
    with pytest.raises(ConfigError) as error:
        read({"a": pool})
    assert expected in str(error.value)


@pytest.mark.parametrize(
    ("pools", "expected"),
    [
        ({"a": {"tasks": ["x.*"]}, "b": {"tasks": ["x.*"]}}, "'a' and 'b' both claim 'x.*'"),
        ({"a": {"tasks": ["x.y"]}, "b": {"tasks": ["x.*"]}}, "both claim 'x.y'"),
        ({"a": {"tasks": ["x[12]"]}, "b": {"tasks": ["x[12]"]}}, "both claim 'x[12]'"),
        ({"a": {}, "b": {"queue": "a"}}, "have the same queue"),
        ({"a": {"helps": ["mial"]}, "mail": {}}, "no such pool. Did you mean 'mail'?"),
        ({"a": {"helps": "a"}}, "helps itself"),
        ({"a": {"helps": ["b"]}, "b": {"prefix": "bwrap"}}, "enter or leave a sandbox"),
        ({"a": {"helps": ["default"], "image": "shop"}}, "enter or leave a sandbox"),
        ({"a": {"helps": ["b"], "pool": "threads"}, "b": {"time_limit": 5}}, "cannot keep its time_limit"),
        ({"a": {"helps": ["b"]}, "b": {"priority": 3}}, "their order is unclear"),
        ({"a b": {}}, "cannot name a pool"),
        ({"default": {"queue": "q"}}, "task_default_queue"),
    ],
)
def test_pools_that_clash_are_refused(pools, expected):
    with pytest.raises(ConfigError) as error:
        read(pools)
    assert expected in str(error.value)


def test_a_task_belongs_to_the_pool_that_claims_it_or_else_to_the_default():
    pools = read({"a": {"tasks": "mail.*"}, "b": {"tasks": ["*.report"], "queue": "q"}})
    assert [pool_of_task(pools, name) for name in ("mail.x.y", "s.report", "Mail.x")] == ["a", "b", "default"]
    assert pool_queues(pools, "celery") == {"a": "a", "b": "q", "default": "celery"}
    assert pool_queues({}, "celery") == {}
    with pytest.raises(ConfigError, match=r"both claim 'mail\.report'"):
        pool_of_task(pools, "mail.report")
    with pytest.raises(ConfigError, match="Celery's default queue"):
        pool_queues(pools, "q")


def test_each_key_becomes_an_option_that_celery_worker_has():
    from celery.bin.worker import worker

    keys = {"pool": "prefork", "autoscale": [0, 8], "prefetch": 2, "time_limit": "1m", "soft_time_limit": 50}
    pool = Pool(**keys, memory_limit="512MiB", max_tasks_per_child=7)
    command, *options = worker_arguments("a", pool, "q", "%h")
    assert [command, *options] == [
        "worker",
        "--hostname=a@%h",
        "--queues=q",
        "--pool=prefork",
        "--autoscale=8,0",
        "--prefetch-multiplier=2",
        "--time-limit=60.0",
        "--soft-time-limit=50.0",
        "--max-memory-per-child=524288",
        "--max-tasks-per-child=7",
    ]
    assert {option.split("=")[0] for option in options} <= {o for param in worker.params for o in param.opts}


def test_a_container_is_given_the_names_of_celerys_variables_and_no_value():
    pool = Pool(image="shop:1", engine="podman", engine_options="--memory 1g", prefix=["sudo"])
    assert " ".join(command_prefix(pool, {"CELERY_BROKER_URL": "secret", "HOME": "/"})) == (
        "sudo podman run --rm --interactive --init --env=CELERY_BROKER_URL --memory 1g shop:1"
    )


def test_the_wait_before_a_restart_doubles_up_to_a_limit():
    assert [restart_delay_s(exits) for exits in range(8)] == [0.5, 1, 2, 4, 8, 16, 30, 30]
