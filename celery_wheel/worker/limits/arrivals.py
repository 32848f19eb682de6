"""Reads, from a message that has just arrived, what its limits need to know."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kombu.utils.encoding import ensure_bytes

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.ids import digest_of, run_id
from celery_wheel.base.text import describe_error
from celery_wheel.broker.queues import priority_numbers
from celery_wheel.context import Context
from celery_wheel.limits.rules.needs import SENT_HEADER, Need, limits_by_task
from celery_wheel.runs.rules.states import PART_HEADER
from celery_wheel.runs.rules.tickets import Ticket, diverted_id

_HIGHEST_PRIORITY = 255


@dataclass(slots=True)
class LimitedCall:
    """What a delivery carries if a limit matches its task. It has no needs if it will not run anyway."""

    needs: tuple[Need, ...]
    # When it was sent if its producer says so, and otherwise when it came.
    since_us: int
    # Its priority, with 0 the most urgent on any broker.
    rank: int
    # Why it must fail in place of running.
    error: InvalidError | None = None
    # Whether it had no run until this worker gave it a ticket.
    is_adopted: bool = False
    # Whether nothing tells it from an earlier message with the same id and arguments, but that it is new.
    may_be_repeat: bool = False


class Arrivals:
    """Knows which tasks are limited. Making it raises `ConfigError` if a limit does not fit one of them."""

    def __init__(self, context: Context) -> None:
        limits, self._clock = context.settings.limits, context.clock
        self.by_task = limits_by_task(context.app.tasks, limits) if limits else {}
        numbers = priority_numbers(context.app) if limits else None
        self._is_zero_most_urgent = not numbers or numbers["critical"] < numbers["low"]

    def read(self, message: Any, task: str, has_expired: bool) -> LimitedCall:
        """Read the keys of a limited task's message."""
        sent_us, now_us = message.headers.get(SENT_HEADER), self._clock.now_us()
        since_us = min(sent_us, now_us) if type(sent_us) is int and sent_us > 0 else now_us
        priority = message.properties.get("priority")
        number = min(max(priority, 0), _HIGHEST_PRIORITY) if type(priority) is int else 0
        call = LimitedCall((), since_us, number if self._is_zero_most_urgent else _HIGHEST_PRIORITY - number)
        limits = self.by_task[task]
        try:
            if not has_expired:
                call.needs = limits.needs(*(_arguments(message) if limits.reads_arguments else ((), {})))
        except InvalidError as error:
            call.error = error
        except Exception as error:
            call.error = InvalidError(f"The arguments of {task} cannot be read. {describe_error(error)}")
        return call


def adopt(message: Any, fields: Mapping[str, Any], call: LimitedCall, tag: object, is_marked: bool) -> Ticket:
    """Give an ordinary message a ticket, which is the same whenever the broker delivers it again.

    `tag` is the broker's own lasting name for the message, if it has one.
    """
    task_id, sent_us = str(fields.get("id")), message.headers.get(SENT_HEADER)
    name = f"{fields.get('task')}:{sent_us}:{tag}"
    # An id begins with a time. Where none is known, more of a hash makes a collision less likely.
    at_us = sent_us if type(sent_us) is int and 0 < sent_us < 1 << 56 else int(digest_of(task_id)[:12], 16)
    id = diverted_id(name, task_id, fields.get("retries"), at_us, ensure_bytes(message.body))
    call.is_adopted, call.may_be_repeat = True, not (tag or is_marked)
    return _give_ticket(message, id)


def adopt_anew(message: Any, ticket: Ticket, call: LimitedCall) -> Ticket:
    """Give a ticket of its own to a message that repeats another's id and arguments, since Celery runs both."""
    call.may_be_repeat = False
    return _give_ticket(message, run_id(call.since_us, ticket.partition))


def _give_ticket(message: Any, id: str) -> Ticket:
    # A copy that this worker publishes must stand for the same run.
    message.headers[PART_HEADER] = id
    return Ticket(id, 0, "part")


def _arguments(message: Any) -> tuple[Any, Any]:
    body = message.decode()
    return (
        (body.get("args") or (), body.get("kwargs") or {}) if isinstance(body, dict) else (body[0], body[1])
    )
