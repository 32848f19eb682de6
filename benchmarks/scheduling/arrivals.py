"""When messages reach the broker, found by asking for the queue's length.

A consumer would compete with the scheduler for CPU, and would time itself. So nothing is read until the end,
and the nth message counts as having arrived when a length of n was first seen: always a little after it did.
"""

import contextlib
import json
import time
from array import array

import kombu
import redis
from kombu.transport.virtual import Base64

from tests.support import Watcher

QUEUE = "celery"


class Arrivals:
    def __init__(self, broker_url):
        self.times_s = array("d")
        self._url = broker_url
        self._stack = contextlib.ExitStack()
        if broker_url.startswith("redis"):
            self._redis = self._stack.enter_context(
                redis.Redis.from_url(broker_url, single_connection_client=True)
            )
            self._length = lambda: self._redis.llen(QUEUE)
            self._pause_s = 0.0005
        else:
            self._redis = None
            channel = self._stack.enter_context(kombu.Connection(broker_url)).default_channel
            kombu.Queue(QUEUE, kombu.Exchange(QUEUE), QUEUE)(channel).declare()
            self._length = lambda: channel.queue_declare(QUEUE, passive=True).message_count
            self._pause_s = 0.002

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def watch(self, until_s, count=float("inf"), pause_s=None):
        """Note arrivals until that time, or until `count` have come. A longer pause takes less CPU."""
        while True:
            new = self._length() - len(self.times_s)
            now_s = time.time()
            self.times_s.extend(array("d", [now_s]) * new)
            if now_s >= until_s or len(self.times_s) >= count:
                return
            time.sleep(pause_s or self._pause_s)

    def messages(self):
        """The headers and arguments of all that the queue holds, oldest first. Stop the senders before."""
        if self._redis is None:
            count = self._length()
            with Watcher(self._url, QUEUE) as watcher:
                return [(message.headers, message.args) for message in watcher.wait(count)]
        envelopes = map(json.loads, reversed(self._redis.lrange(QUEUE, 0, -1)))
        return [(each["headers"], json.loads(Base64().decode(each["body"]))[0]) for each in envelopes]


def sleep_until(instant_s):
    time.sleep(max(instant_s - time.time(), 0))
