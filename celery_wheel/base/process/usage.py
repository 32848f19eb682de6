"""Measures CPU and memory within the limits of this process's container."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from celery_wheel.base.resources import Resources


@dataclass(frozen=True)
class _Counters:
    """The seconds of CPU used and waited for, as they stood at one moment."""

    at_s: float
    process_s: float
    host_busy_s: float
    host_total_s: float
    group_s: dict[Path, float]
    waited_s: dict[str, float]


class ResourceMonitor:
    """Samples this process's use of CPU and memory. Each sample covers the time since the one before.

    Make it after a fork, and use it from one thread.
    """

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._process = psutil.Process()
        self._cpu_groups = list(_groups(root, "cpu"))
        self._memory_groups = list(_groups(root, "memory"))
        self._before = self._count(self._quota()[1])

    def sample(self) -> Resources:
        # Limits are read each time, because a running container can be resized.
        cpus, group = self._quota()
        before, now = self._before, self._count(group)
        self._before = now
        elapsed_s = now.at_s - before.at_s
        if group in before.group_s:
            cpu = _share(now.group_s[group] - before.group_s[group], elapsed_s * cpus)
        else:
            cpu = _share(now.host_busy_s - before.host_busy_s, now.host_total_s - before.host_total_s)
        waited_s = sum(total - before.waited_s.get(thread, 0) for thread, total in now.waited_s.items())
        return Resources(
            cpus=cpus,
            cpu=cpu,
            memory=self._memory(),
            process_cpu=cpus * _share(now.process_s - before.process_s, elapsed_s * cpus),
            cpu_wait=_share(waited_s, elapsed_s),
            rss_bytes=self._process.memory_info().rss,
        )

    def _count(self, group: Path | None) -> _Counters:
        host = psutil.cpu_times()._asdict()
        # Linux counts a guest's time a second time, under "user" and "nice".
        total_s = sum(seconds for kind, seconds in host.items() if not kind.startswith("guest"))
        threads = self._root.glob("proc/self/task/*")
        return _Counters(
            at_s=time.monotonic(),
            process_s=time.process_time(),
            host_busy_s=total_s - host["idle"] - host.get("iowait", 0),
            host_total_s=total_s,
            group_s={group: _used_s(group)} if group else {},
            waited_s={t.name: int(words[1]) / 1e9 for t in threads if (words := _words(t / "schedstat"))},
        )

    def _quota(self) -> tuple[float, Path | None]:
        """Return the cores that may be used, and the group whose quota says so if one does."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        tightest: tuple[float, Path | None] = (cores, None)
        for group in self._cpu_groups:
            words = _words(group / "cpu.max") or [
                *_words(group / "cpu.cfs_quota_us"),
                *_words(group / "cpu.cfs_period_us"),
            ]
            if len(words) == 2 and words[0].isdigit() and int(words[0]) / int(words[1]) <= tightest[0]:
                tightest = (int(words[0]) / int(words[1]), group)
        return tightest

    def _memory(self) -> float:
        host = psutil.virtual_memory()
        shares = []
        for group in self._memory_groups:
            limit = _number(group / "memory.max") or _number(group / "memory.limit_in_bytes")
            if 0 < limit < host.total:
                used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes")
                stat = _table(group / "memory.stat")
                # The kernel drops idle file cache before it kills anything.
                cache = stat.get("total_inactive_file", stat.get("inactive_file", 0))
                shares.append(_share(used - cache, limit))
        return max(shares, default=_share(host.total - host.available, host.total))


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """List this process's cgroup and those above it, any of which may hold the limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            # A container may be told the host's name for a group that it sees as the top.
            own = Path(name.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents) if (mount / part).is_dir())


def _used_s(group: Path) -> float:
    return _table(group / "cpu.stat").get("usage_usec", 0) / 1e6 or _number(group / "cpuacct.usage") / 1e9


def _share(part: float, whole: float) -> float:
    return min(max(part / whole, 0.0), 1.0) if whole > 0 else 0.0


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # Which files exist depends on the system and its version of cgroups.
        return ""


def _words(path: Path) -> list[str]:
    return _read(path).split()


def _number(path: Path) -> int:
    return int(text) if (text := _read(path).strip()).isdigit() else 0


def _table(path: Path) -> dict[str, int]:
    words = _words(path)
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))
