"""Virtual time, and threads that take turns in an order that a seed decides."""

import math

from greenlet import getcurrent, greenlet

SECOND_US = 1_000_000
# Even a wait of nothing takes this long, so that a loop that polls sees time pass.
_LEAST_WAIT_US = 50


class Kernel:
    """A node's `Runtime` in virtual time, so that the product's own start, stop and waits run."""

    def __init__(self, rng):
        self.now_us = 0
        # The processes whose threads are given no turn.
        self.frozen = set()
        # When each process last had a turn.
        self.ran_us = {}
        self._rng = rng
        self._threads = []

    def monotonic(self):
        return self.now_us / SECOND_US

    def event(self):
        return _Event(self)

    def start_thread(self, target, _name):
        return _Thread(self, self.spawn(target, getcurrent().process))

    def spawn(self, target, process=None):
        """Threads that it starts belong to the same process."""
        thread = greenlet(target, self._root())
        thread.process, thread.wake_us = process, self.now_us
        self._threads.append(thread)
        return thread

    def kill(self, process):
        for thread in [one for one in self._threads if one.process is process]:
            self._threads.remove(thread)
            thread.throw()

    def sleep(self, seconds):
        thread = getcurrent()
        thread.wake_us = math.inf if seconds is None else self.now_us + max(_us(seconds), _LEAST_WAIT_US)
        thread.parent.switch()

    def run(self, seconds):
        until_us = self.now_us + _us(seconds)
        while True:
            awake = [one for one in self._threads if one.process not in self.frozen]
            next_us = max(min((one.wake_us for one in awake), default=math.inf), self.now_us)
            if next_us > until_us:
                self.now_us = until_us
                return
            self.now_us = next_us
            thread = self._rng.choice([one for one in awake if one.wake_us <= next_us])
            self.ran_us[thread.process] = next_us
            thread.switch()
            if thread.dead:
                self._threads.remove(thread)

    def _root(self):
        return getcurrent().parent if getcurrent() in self._threads else getcurrent()


class _Thread:
    def __init__(self, kernel, thread):
        self._kernel, self._greenlet = kernel, thread

    def is_alive(self):
        return not self._greenlet.dead

    def join(self, timeout):
        until_us = self._kernel.now_us + _us(timeout)
        while self.is_alive() and self._kernel.now_us < until_us:
            self._kernel.sleep(0.005)


class _Event:
    def __init__(self, kernel):
        self._kernel, self._is_set, self._waiter = kernel, False, None

    def set(self):
        self._is_set = True
        if self._waiter is not None:
            self._waiter.wake_us = self._kernel.now_us

    def clear(self):
        self._is_set = False

    def wait(self, timeout):
        self._waiter = getcurrent()
        self._kernel.sleep(0 if self._is_set else timeout)
        self._waiter = None


def _us(seconds):
    return round(seconds * SECOND_US)
