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


TWO_DEATHS = """
    import logging
    from billiard.util import get_logger
    from celery.concurrency.prefork import TaskPool
    from kombu.asynchronous import Hub

    from celery_wheel.compat.worker.pool import keep_written_jobs

    def begin(label):
        record(label)
        time.sleep(60)

    def kill(process):
        os.kill(process.pid, 9)
        while process.is_alive():
            time.sleep(0.01)

    for label in ("plain", "kept"):
        pool, hub = TaskPool(2, app=app, initargs=(app, "test"), threads=False, putlocks=False), Hub()
        pool.start()
        pool.register_with_event_loop(hub)
        if label == "kept":
            keep_written_jobs(pool)
        processes, job = pool._pool, pool.apply_async(begin, (label,), error_callback=lambda error: None)
        while not job._write_to:
            hub.run_once()
        while label not in open("journal.jsonl").read():
            time.sleep(0.01)
        # Billiard looks at the last first. It finds that one alive, and then logs the death of the other.
        processes._pool.sort(key=lambda process: process is job._write_to)
        idle, busy = processes._pool
        handler = logging.Handler(logging.ERROR)
        handler.emit = lambda _: busy.is_alive() and kill(busy)
        get_logger().addHandler(handler)
        kill(idle)
        processes.maintain_pool()
        get_logger().removeHandler(handler)
        is_put_back = job in processes.outbound_buffer
        while not (is_put_back or job.ready()):
            hub.run_once()
        print(label, "starts again" if is_put_back else job._value.type.__name__)
        pool.terminate()
"""


def test_a_begun_task_is_not_started_again_when_two_processes_die_together(project):
    printed = project.write(broker_url="memory://").python(TWO_DEATHS, timeout=60).stdout
    assert printed.splitlines() == ["plain starts again", "kept WorkerLostError"]
