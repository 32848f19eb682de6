"""Has committed firings built, holds them in the timing wheel, and publishes each at its time."""

import logging
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence

from celery_wheel.base.clock import Clock
from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.base.process.threads import ThreadPool
from celery_wheel.broker.publisher import Publisher
from celery_wheel.node.firing.builder import MessageBuilder
from celery_wheel.node.firing.failures import explain
from celery_wheel.node.firing.firing import BuildTime, Firing, RankedQueue, entry_of
from celery_wheel.node.firing.wheel import TimingWheel
from celery_wheel.runs.sending.publishing import publish

logger = logging.getLogger(__name__)

# The time allowed for building one message that a tracer sees. Fewer than this many are built at their due time.
TRACED_BUILD_US, _FEWEST_TRACED_AHEAD = 1000, 50
# An urgent run waits behind no more than this many others.
_MOST_AT_ONCE = 2500
_PING_EVERY_US = 2 * SECOND_US
_WARM_EVERY_US = 50_000
# What a full broker has put off is offered again after this long, and a little more for each firing.
_POSTPONE_US, _POSTPONE_EACH_US = 50_000, 10
_FROZEN_AFTER_S = 1.5


class Dispatcher(Service):
    """Publishes on its own thread, which runs none of the app's code: that is left to two pools of threads."""

    def __init__(self, publisher: Publisher, builder: MessageBuilder, clock: Clock) -> None:
        super().__init__()
        self.builder = builder
        self._publisher, self._clock = publisher, clock
        self._arrived: deque[Firing] = deque()
        self._wheel = TimingWheel[int](clock.now_us(), tick_us=500)
        self._at: dict[int, list[Firing]] = defaultdict(list)
        self._ready = RankedQueue()
        self._postponed: list[Firing] = []
        self._offer_again_us = 0
        self._answered_us: int | None = None
        self._warmed_us = 0
        # What is due now must not wait behind what is only being built ahead, nor the other way round.
        self.early = ThreadPool("builder", self._build, entry_of, self.wake, RankedQueue())
        self.late = ThreadPool("due-time builder", self._build, entry_of, self.wake, RankedQueue())

    @property
    def has_begun(self) -> bool:
        return self._answered_us is not None

    @property
    def reaches_broker(self) -> bool:
        return self.has_begun and self.failure is None and self.busy_s < _FROZEN_AFTER_S

    @property
    def busy_s(self) -> float:
        """How long the step under way has taken. A wait in the broker's alarm does not count as being stuck."""
        return min(super().busy_s, self._publisher.since_blocked_s)

    @property
    def blocked_reason(self) -> str | None:
        return self._publisher.blocked_reason

    def held_up(self) -> dict[Hashable, int]:
        """Return, for each entry whose code is slow, how many more of its firings are waiting for it."""
        return self.early.held_up() | self.late.held_up()

    def add(self, firings: Sequence[Firing]) -> None:
        """Take firings that have been committed. Any thread may call it."""
        self.builder.set_build_times(firings)
        traced = Counter(one.fire_us for one in firings if one.build_time is BuildTime.ONCE_COMMITTED)
        to_build, to_hold = list[Firing](), list[Firing]()
        for firing in firings:
            if firing.build_time is BuildTime.ONCE_COMMITTED:
                if traced[firing.fire_us] < _FEWEST_TRACED_AHEAD:
                    firing.build_time = BuildTime.WHEN_DUE
                else:
                    firing.head_start_us = traced[firing.fire_us] * TRACED_BUILD_US
            is_buildable = firing.packed is None and firing.build_time is BuildTime.ANY
            (to_build if is_buildable else to_hold).append(firing)
        self.early.add(to_build)
        if to_hold:
            self._arrived.extend(to_hold)
            self.wake()

    def step(self) -> float | None:
        arrived = self._take_arrivals()
        now_us = self._clock.now_us()
        for at_us in self._wheel.advance(now_us):
            self._ready.extend(self._at.pop(at_us))
        if self._postponed and self._clock.local_us() >= self._offer_again_us and not self._ready:
            self._ready.put_back(self._postponed)
            self._postponed = []
        while self._ready:
            if firings := self._sendable(self._ready.take(_MOST_AT_ONCE), now_us):
                self._send(firings)
                return 0
        next_us = self._wheel.next_deadline_us()
        wait_us = _PING_EVERY_US if next_us is None else min(next_us - now_us, _PING_EVERY_US)
        if self._postponed:
            wait_us = min(wait_us, self._offer_again_us - self._clock.local_us())
        if self.failure is not None or wait_us > 20_000:
            self._keep_in_touch(arrived)
        return max(wait_us - (self._clock.now_us() - now_us), 0) / SECOND_US

    def _build(self, firing: Firing) -> None:
        try:
            self.builder.build(firing)
        except (Exception, SystemExit) as error:
            logger.debug("Building %s failed.", firing.run.id, exc_info=True)
            firing.recorder.unsent(firing, *explain(error))
        else:
            self._arrived.append(firing)

    def _take_arrivals(self) -> list[Firing]:
        arrived = [self._arrived.popleft() for _ in range(len(self._arrived))]
        for firing in arrived:
            at_us = firing.fire_us if firing.packed else firing.fire_us - firing.head_start_us
            if at_us not in self._at:
                self._wheel.add(at_us, at_us, at_us)
            self._at[at_us].append(firing)
        return arrived

    def _sendable(self, firings: list[Firing], now_us: int) -> list[Firing]:
        """Return those that can go as they are. The rest are built first, or left to another node."""
        sendable, unready = [], []
        for firing in firings:
            if firing.stale_us < now_us and not firing.recorder.may_send_stale(firing.run, now_us):
                firing.recorder.close([firing])
            elif (
                firing.packed is None
                or firing.fire_us > now_us
                or (firing.timing and firing.timing.good_until_us < now_us)
            ):
                unready.append(firing)
            else:
                sendable.append(firing)
        self.late.add(unready)
        return sendable

    def _send(self, firings: list[Firing]) -> None:
        try:
            published = publish(self._publisher, firings)
        except Exception:
            self._ready.put_back(firings)
            raise
        self._answered_us = self._clock.local_us()
        if published.postponed:
            self._postponed += published.postponed
            self._offer_again_us = self._answered_us + _POSTPONE_US + _POSTPONE_EACH_US * len(self._postponed)
        for firing, reason in published.refused:
            firing.recorder.unsent(firing, reason, is_transient=True)
        now_us, by_recorder = self._clock.now_us(), defaultdict(list)
        for firing in published.sent:
            by_recorder[firing.recorder].append(firing)
        for recorder, sent in by_recorder.items():
            recorder.sent(sent, now_us)

    def _keep_in_touch(self, coming: list[Firing]) -> None:
        """Use a lull to find out whether the broker is there, and to declare what is about to be needed."""
        local_us, answered_us = self._clock.local_us(), self._answered_us
        if self.failure is not None or answered_us is None or local_us - answered_us >= _PING_EVERY_US:
            self._publisher.ping()
            self._answered_us = local_us
        if local_us - self._warmed_us >= _WARM_EVERY_US and (built := [one for one in coming if one.packed]):
            self._warmed_us = local_us
            self._publisher.warm([firing.encoded for firing in built[:_MOST_AT_ONCE]])
