import gc
import weakref

from celery_wheel.base.process import collector


class Cycle:
    def __init__(self):
        self.itself = self


def test_cycles_are_collected_only_when_the_collector_has_not_run_by_itself():
    with collector.collector_paused():
        quiet = collector.QuietCollector(quiet_s=-1)
        gc.collect(0)
        cycle = weakref.ref(Cycle())
        quiet.tend()
        assert cycle() is not None
        quiet.tend()
        assert cycle() is None
