"""What a node has fired, and how late."""

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from celery_wheel.base.instants import SECOND_US
from celery_wheel.cluster.rules.load import LoadMeter
from celery_wheel.cluster.rules.nodes import LATENESS_BOUNDS_S, Sample, Totals, quantile

_RESOLUTION_US = 100


class Meter:
    """Counts firings for the metrics, the node's samples and the load of each partition. Any thread may call it."""

    def __init__(self) -> None:
        self.totals = Totals()
        self.latest = Sample(0, 0, 0, 0, 0)
        self._lock = threading.Lock()
        self._loads = LoadMeter()
        self._lateness_us: Counter[int] = Counter()
        self._missed_before = 0

    def count_sent(self, partitions: Iterable[int], lateness_us: Iterable[int], now_us: int) -> None:
        lateness = Counter(-(-late_us // _RESOLUTION_US) * _RESOLUTION_US for late_us in lateness_us)
        with self._lock:
            for partition, count in Counter(partitions).items():
                self._loads.add(partition, count, now_us)
            self._lateness_us.update(lateness)
            buckets, sum_s = list(self.totals.lateness_buckets), self.totals.lateness_sum_s
            for late_us, count in lateness.items():
                buckets[bisect_left(LATENESS_BOUNDS_S, late_us / SECOND_US)] += count
                sum_s += count * late_us / SECOND_US
            self.totals = replace(
                self.totals, sent=sum(buckets), lateness_sum_s=sum_s, lateness_buckets=tuple(buckets)
            )

    def count(self, missed: int = 0, skipped: int = 0, failed: int = 0) -> None:
        with self._lock:
            old = self.totals
            self.totals = replace(
                old, missed=old.missed + missed, skipped=old.skipped + skipped, failed=old.failed + failed
            )

    def loads(self, now_us: int) -> dict[int, float]:
        with self._lock:
            return self._loads.rates(now_us)

    def sample(self, now_us: int) -> Sample:
        """Sum up what has happened since the last call."""
        with self._lock:
            lateness, self._lateness_us = self._lateness_us, Counter()
            missed, self._missed_before = self.totals.missed - self._missed_before, self.totals.missed
        ordered = sorted(lateness.items())
        self.latest = Sample(
            now_us, lateness.total(), missed, quantile(ordered, 0.5), quantile(ordered, 0.99)
        )
        return self.latest
