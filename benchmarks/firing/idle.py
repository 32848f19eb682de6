"""What a scheduler costs while nothing is due."""

import ctypes
import time

from benchmarks.scheduling.contenders import Beat, DjangoBeat, RedBeat, Variant, Wheel
from benchmarks.scheduling.workloads import Dormant
from tests.support import MariaDB

SETTLE_S = 5


def run(bench):
    count = bench.size(1000, quick=20)
    contenders = [kind(bench, Variant()) for kind in (Wheel, DjangoBeat, RedBeat, Beat)]
    for contender in contenders:
        contender.store(Dormant(count))
    wheel, django, *others = contenders
    # The two that use MariaDB take turns, because its counters do not tell clients apart.
    for contender in [django, *others]:
        contender.start()
    peers_cpu, django_statements = measure(bench, django, *others)
    django.kill()
    wheel.start()
    report(bench, f"{count:,} stored", wheel, peers_cpu, {django.name: django_statements})


def report(bench, prefix, wheel, peers_cpu=None, peers_statements=None):
    cpu, statements = measure(bench, wheel)
    bench.record(f"{prefix}, idle: CPU", cpu[wheel.name], "% of a core", peers=peers_cpu or {}, target="1%")
    bench.record(f"{prefix}, idle: SQL", statements, "statements/s", peers=peers_statements or {}, target="6")


def measure(bench, *contenders):
    """Each one's share of a core, and the statements a second that MariaDB was sent, COMMIT included."""
    duration_s = bench.size(10, quick=2)
    server = bench.server(MariaDB)

    def statements():
        return int(server.execute("SHOW GLOBAL STATUS LIKE 'Questions'")[0][1])

    def cpu_s():
        return [_cpu_s(each.nodes[0].pid) for each in contenders]

    time.sleep(SETTLE_S)
    earlier, before, cpu_before_s = statements(), statements(), cpu_s()
    time.sleep(duration_s)
    after, cpu_after_s = statements(), cpu_s()
    shares = {
        each.name: (end_s - start_s) / duration_s * 100
        for each, start_s, end_s in zip(contenders, cpu_before_s, cpu_after_s, strict=True)
    }
    asking = before - earlier  # What one reading of the counter adds to it.
    return shares, (after - before - asking) / duration_s


def _cpu_s(pid):
    """From the process's own clock: /proc counts in steps of 10 ms, more than an idle peer uses in all."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    return time.clock_gettime(clock.value)
