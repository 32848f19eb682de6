import time

import pytest
import redis
from celery import Celery

from celery_wheel.contrib.http import HttpError
from celery_wheel.settings.connections import HTTP_TASK
from tests.support.servers.http_service import reply, serving


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_worker_retries_a_call_and_its_secret_reaches_neither_redis_nor_the_log(
    project, redis_url, closing, pool
):
    service = closing(serving())
    partner = {
        "base_url": service.url,
        "auth": {"type": "bearer", "token": {"env": "PARTNER_TOKEN"}},
        "backoff": 0.01,
    }
    project.write(
        "from celery_wheel.contrib.http import register\nregister(app)",
        broker_url=redis_url,
        result_backend=redis_url,
        result_extended=True,
        wheel_connections={"partner": partner, "hasty": {**partner, "timeout": 0.5, "retries": 0}},
    )
    worker = project.worker(f"--pool={pool}", "--loglevel=DEBUG", env={"PARTNER_TOKEN": "hunter2-sesame"})
    client = closing(Celery(broker=redis_url, backend=redis_url, set_as_current=False))
    arrivals_s = []

    def echo(status, **headers):
        def answer(request):
            arrivals_s.append(time.time())
            said = request.headers["authorization"]
            return reply(status, {"you sent": said}, etag=said, **headers)

        return answer

    # More retries than the three that Celery allows a task by default.
    service.answer(echo(429, retry_after=1), *[echo(503)] * 3, echo(201), echo(403))
    created = client.send_task(HTTP_TASK, ["partner", "POST", "/orders"], {"json": {"id": 7}})
    assert created.get(timeout=120)["body"] == {"you sent": "Bearer [redacted]"}
    assert service.sent("idempotency-key") == [created.id] * 5
    assert service.sent("authorization") == ["Bearer hunter2-sesame"] * 5
    assert arrivals_s[1] - arrivals_s[0] >= 1

    with pytest.raises(HttpError, match=r"answered 403.*\[redacted\]") as caught:
        client.send_task(HTTP_TASK, ["partner"]).get(timeout=120)
    assert caught.value.status == 403

    service.drip(b"HTTP/1.1 200 OK\r\nX-Slow: ")
    with pytest.raises(HttpError, match=r"timeout of 0\.5 s"):
        client.send_task(HTTP_TASK, ["hasty"]).get(timeout=120)

    store = closing(redis.Redis.from_url(redis_url, decode_responses=True))
    stored = "".join(store.mget(store.keys("celery-task-meta-*")))
    for text in (stored, worker.log):
        assert "[redacted]" in text
        assert "hunter2" not in text
