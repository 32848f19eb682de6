"""Holds committed firings in the timing wheel, and publishes each at its time."""

from collections import defaultdict, deque

from celery_wheel.base.clock import Clock
from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.broker.publisher import Publisher
from celery_wheel.node.firing.builder import Builder
from celery_wheel.node.firing.composer import Composer
from celery_wheel.node.firing.firing import Firing, RankedQueue
from celery_wheel.node.firing.wheel import TimingWheel

# An urgent run waits behind no more than this many others.
_MOST_AT_ONCE = 2500
_PING_EVERY_US = 2 * SECOND_US
_RETIME_AFTER_US = 250_000
# While messages are being built at their due time, those that are ready go out at least this often.
_COLLECT_EVERY_S = 0.01
_FROZEN_AFTER_S = 1.5


class Dispatcher(Service):
    def __init__(self, publisher: Publisher, composer: Composer, clock: Clock) -> None:
        super().__init__()
        self._publisher, self._clock = publisher, clock
        self._arrived: deque[Firing] = deque()
        self._wheel = TimingWheel[int](clock.now_us(), tick_us=500)
        self._at: dict[int, list[Firing]] = defaultdict(list)
        self._ready = RankedQueue()
        self._answered_us: int | None = None
        # Two threads, so that a slow `BeatLazyFunc` or receiver holds up nothing that could be built ahead.
        self.early = Builder(
            "builder",
            lambda one: composer.ahead(one.run, one.schedule, one.fire_us),
            self._arrived.append,
            self.wake,
        )
        self.late = Builder(
            "due-time builder",
            lambda one: composer.now(one.run, one.schedule),
            self._arrived.append,
            self.wake,
        )

    @property
    def has_begun(self) -> bool:
        return self._answered_us is not None

    @property
    def reaches_broker(self) -> bool:
        return self.has_begun and self.failure is None and self.busy_s < _FROZEN_AFTER_S

    def step(self) -> float | None:
        early = self._take_arrivals()
        now_us = self._clock.now_us()
        for fire_us in self._wheel.advance(now_us):
            self._ready.extend(self._at.pop(fire_us))
        while self._ready:
            if self._send(self._sendable(self._ready.take(_MOST_AT_ONCE), now_us)):
                return 0
        next_us = self._wheel.next_deadline_us()
        wait_us = _PING_EVERY_US if next_us is None else min(next_us - now_us, _PING_EVERY_US)
        if self.failure is not None or wait_us > 20_000:
            self._keep_in_touch(early)
            wait_us -= self._clock.now_us() - now_us
        wait_s = max(wait_us, 0) / SECOND_US
        return min(wait_s, _COLLECT_EVERY_S) if self.late.has_work else wait_s

    def _take_arrivals(self) -> list[Firing]:
        arrived = [self._arrived.popleft() for _ in range(len(self._arrived))]
        for firing in arrived:
            if firing.fire_us not in self._at:
                self._wheel.add(firing.fire_us, firing.fire_us, firing.fire_us)
            self._at[firing.fire_us].append(firing)
        return arrived

    def _sendable(self, firings: list[Firing], now_us: int) -> list[Firing]:
        sendable, unbuilt = [], []
        for firing in firings:
            built = firing.built
            if firing.stale_us < now_us and not firing.ledger.may_send_stale(firing.run, now_us):
                firing.ledger.close([firing])
            elif built is None or (built.timed_for_us or now_us) < now_us - _RETIME_AFTER_US:
                unbuilt.append(firing)
            else:
                sendable.append(firing)
        if unbuilt:
            self.late.add(unbuilt)
        return sendable

    def _send(self, firings: list[Firing]) -> bool:
        if not firings:
            return False
        try:
            refusals = self._publisher.send([firing.built.parcel for firing in firings if firing.built])
        except Exception:
            self._ready.put_back(firings)
            raise
        self._answered_us = self._clock.local_us()
        now_us, sent = self._clock.now_us(), defaultdict(list)
        for index, firing in enumerate(firings):
            if index in refusals:
                firing.ledger.unsent(firing, refusals[index], is_transient=True)
            else:
                sent[firing.ledger].append(firing)
        for ledger, its_own in sent.items():
            ledger.sent(its_own, now_us)
        return True

    def _keep_in_touch(self, coming: list[Firing]) -> None:
        """Use a lull to find out whether the broker is there, and to declare what is about to be needed."""
        local_us = self._clock.local_us()
        if (
            self.failure is not None
            or self._answered_us is None
            or local_us - self._answered_us >= _PING_EVERY_US
        ):
            self._publisher.ping()
            self._answered_us = local_us
        if parcels := [firing.built.parcel for firing in coming if firing.built]:
            self._publisher.warm(parcels)
