"""What each of a node's process-wide settings gains over Python's default, while it builds a burst's messages."""

import gc
import multiprocessing
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from celery import Celery

from celery_wheel.base.process.allocator import share_one_heap
from celery_wheel.base.process.collector import collect_seldom
from celery_wheel.base.process.threads import switch_threads_often
from celery_wheel.broker.recorder import Recorder

PLAIN = "Python's default"


def run(bench):
    count = bench.size(20_000, quick=500)
    cases = {
        "collector: the longest pause": (collect_seldom, longest_pause_ms, "ms"),
        "switch interval: a publisher's median lateness": (switch_threads_often, lateness_ms, "ms"),
        "one heap: memory after bursts on three threads": (share_one_heap, memory_mb, "MB"),
    }
    for work, (setting, measure, unit) in bench.cases(cases).items():
        # A setting cannot be undone, so each side has a new process.
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            ours, plain = (pool.apply(_trial, (each, measure, count)) for each in (setting, None))
        bench.record(work, ours, unit, peers={PLAIN: plain})


def longest_pause_ms(count):
    times_s = []
    gc.callbacks.append(lambda *_: times_s.append(time.thread_time()))
    _build(count)
    return (
        max((end - start for start, end in zip(times_s[::2], times_s[1::2], strict=True)), default=0) * 1000
    )


def lateness_ms(count):
    """A publisher gives up the interpreter as it sleeps, and again at each of its round trips."""
    builder, late_ms = threading.Thread(target=_build, args=(count // 4,)), []
    builder.start()
    while builder.is_alive():
        began_s = time.perf_counter()
        for _ in range(3):
            time.sleep(0.0001)
        late_ms.append((time.perf_counter() - began_s) * 1000)
    return statistics.median(late_ms)


def memory_mb(count):
    threads, kept = [ThreadPoolExecutor(1) for _ in range(3)], []
    for thread in threads:
        # Something small always outlives a burst, such as a cache's entry.
        kept.append(thread.submit(_build, count // 6, "x" * 10_000).result()[-1])
    return psutil.Process().memory_info().rss / 1e6


def _trial(setting, measure, count):
    # What a node has imported is part of what the collector searches.
    import celery_wheel.node.node  # noqa: F401

    if setting:
        setting()
    return measure(count)


def _build(count, argument=""):
    app = Celery(broker="memory://", set_as_current=False)
    recorder = Recorder(app, follow_results=False)
    with recorder.record() as messages:
        for number in range(count):
            # A node gives the id. Drawing a random one would let other threads in at each message.
            app.send_task("noop", [number, argument], task_id=str(number), producer=recorder.producer)
    return messages
