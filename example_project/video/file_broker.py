"""kombu's file broker, with one lock around its files. Without it a reader can find one half written."""

import fcntl
from functools import wraps

from kombu.transport import filesystem


def alone(method):
    @wraps(method)
    def locked(channel, *args, **kwargs):
        with open(f"{channel.data_folder_in}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return method(channel, *args, **kwargs)

    return locked


class Channel(filesystem.Channel):
    _put = alone(filesystem.Channel._put)
    _get = alone(filesystem.Channel._get)
    _queue_bind = alone(filesystem.Channel._queue_bind)
    get_table = alone(filesystem.Channel.get_table)


class Transport(filesystem.Transport):
    Channel = Channel
