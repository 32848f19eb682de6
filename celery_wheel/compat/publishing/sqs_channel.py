"""Asks kombu's SQS channel about a queue without creating it. See tests/integration/broker/test_sqs.py."""

from typing import Any


def has_queue(channel: Any, queue: str) -> bool:
    """Whether the queue exists or is predefined. Even a passive declaration would create a missing one."""
    # boto3 is an optional dependency, and this module is imported whatever the broker.
    from kombu.transport.SQS import DoesNotExistQueueException, UndefinedQueueException

    try:
        channel._resolve_queue_url(queue)
    except (DoesNotExistQueueException, UndefinedQueueException):
        return False
    return True


def request_error() -> Any:
    """Return the class of error with which SQS denies a request, which kombu does not list as the broker's."""
    from kombu.transport.SQS import ClientError

    return ClientError
