import os
import time
from types import SimpleNamespace

import pytest

from celery_wheel.base.process import usage as resources
from celery_wheel.base.process.usage import ResourceMonitor

MB = 2**20


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def sample_after_ten_seconds(tmp_path, monkeypatch):
    def sample(before, after):
        write(tmp_path, before)
        with monkeypatch.context() as patch:
            patch.setattr(
                resources, "time", SimpleNamespace(**vars(time) | {"monotonic": iter([0, 10]).__next__})
            )
            monitor = ResourceMonitor(tmp_path)
            write(tmp_path, after)
            return monitor.sample()

    return sample


def test_the_tightest_limit_of_a_v2_group_or_its_parents_counts(sample_after_ten_seconds):
    pod = "sys/fs/cgroup/pod"
    sample = sample_after_ten_seconds(
        {
            "proc/self/cgroup": "0::/pod/app",
            f"{pod}/app/cpu.max": "max 100000",
            f"{pod}/app/memory.max": "max",
            f"{pod}/cpu.max": "50000 100000",
            f"{pod}/cpu.stat": "usage_usec 1000000\nnr_throttled 0",
            f"{pod}/memory.max": 100 * MB,
            f"{pod}/memory.current": 90 * MB,
            f"{pod}/memory.stat": f"anon 1\ninactive_file {30 * MB}",
        },
        {f"{pod}/cpu.stat": "usage_usec 5000000\nnr_throttled 3"},
    )
    assert (sample.cpus, sample.cpu, sample.memory) == pytest.approx((0.5, 0.8, 0.6))


def test_a_v1_container_that_sees_its_group_as_the_top_finds_its_limits(sample_after_ten_seconds):
    top = "sys/fs/cgroup"
    sample = sample_after_ten_seconds(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
            f"{top}/cpu/cpu.cfs_quota_us": 25_000,
            f"{top}/cpu/cpu.cfs_period_us": 100_000,
            f"{top}/cpu/cpuacct.usage": 10**9,
            f"{top}/memory/memory.limit_in_bytes": 200 * MB,
            f"{top}/memory/memory.usage_in_bytes": 70 * MB,
            f"{top}/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {20 * MB}",
        },
        {f"{top}/cpu/cpuacct.usage": 2 * 10**9},
    )
    assert (sample.cpus, sample.cpu, sample.memory) == pytest.approx((0.25, 0.4, 0.25))


def test_waiting_for_a_core_is_summed_over_threads_that_come_and_go(sample_after_ten_seconds, tmp_path):
    tasks = "proc/self/task"
    sample = sample_after_ten_seconds(
        {f"{tasks}/1/schedstat": f"5 {10**9} 1", f"{tasks}/2/schedstat": f"5 {50 * 10**9} 1"},
        {
            f"{tasks}/1/schedstat": f"9 {3 * 10**9} 2",
            f"{tasks}/2/schedstat": "",
            f"{tasks}/3/schedstat": f"1 {10**9} 1",
        },
    )
    assert sample.cpu_wait == pytest.approx(0.3)


def test_without_cgroups_the_host_is_measured(tmp_path):
    monitor = ResourceMonitor(tmp_path)
    began_s = time.process_time()
    while time.process_time() - began_s < 0.05:
        pass
    sample = monitor.sample()
    assert 1 <= sample.cpus <= os.cpu_count()
    assert 0 < sample.cpu <= 1
    assert 0 < sample.memory < 1
    assert sample.process_cpu > 0
    assert sample.rss_bytes > MB
