"""The private parts of Celery's prefork pool that `compat.worker.pool` relies on, with a real pool."""

POOL = """
    from types import SimpleNamespace
    from weakref import ref

    from celery.concurrency.prefork import TaskPool
    from kombu.asynchronous import Hub

    from celery_wheel.compat.worker.pool import keep_written_jobs, may_yet_start

    pool, hub, results = TaskPool(1, app=app, initargs=(app, "test"), threads=False, putlocks=False), Hub(), []
    pool.start()
    pool.register_with_event_loop(hub)
    keep_written_jobs(pool)
    jobs = [pool.apply_async(abs, (-number,), callback=results.append) for number in (1, 2)]
    written, queued = (SimpleNamespace(_apply_result=ref(job)) for job in jobs)
    while not jobs[0]._write_to:
        hub.run_once()
    assert not jobs[0].accepted() and may_yet_start(written, pool) and may_yet_start(queued, pool)

    pool.flush()

    assert may_yet_start(written, pool) and not may_yet_start(queued, pool)
    while not results:
        hub.run_once()
    print(results)
    pool.terminate()
"""


def test_a_flush_keeps_the_job_that_is_in_a_pipe_and_drops_the_one_that_is_not(project):
    assert project.write(broker_url="memory://").python(POOL, timeout=30).stdout.strip() == "[1]"
