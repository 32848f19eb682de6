"""Inside the package an instant is whole microseconds since 1970, UTC. Users see aware datetimes."""

from datetime import datetime, timedelta, timezone, tzinfo

from celery.utils.time import maybe_iso8601, maybe_make_aware
from dateutil.parser import isoparse

from celery_wheel.base.errors import InvalidError

SECOND_US = 1_000_000
DAY_US = 86_400 * SECOND_US
# Work that a hold keeps back is next looked at after this instant, in the year 8307. See `holds.sql`.
HELD_US = 2 * 10**17
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_MICROSECOND = timedelta(microseconds=1)


def to_us(instant: object, field: str = "at") -> int:
    """Convert an aware datetime to an instant. Anything else raises `InvalidError` for `field`."""
    if not isinstance(instant, datetime):
        raise InvalidError(f"{field} must be a datetime, not {instant!r}.", field)
    if instant.utcoffset() is None:
        raise InvalidError(
            f"{field} is {instant.isoformat()}, which has no time zone. "
            "Give it one, such as tzinfo=timezone.utc in Python or a final Z in text.",
            field,
        )
    return (instant - _EPOCH) // _MICROSECOND


def read_instant(value: object, field: str = "the value") -> datetime:
    """Read an aware datetime, or ISO 8601 text with an offset, as a datetime in UTC."""
    try:
        return to_datetime(to_us(parse_time(value, field) if isinstance(value, str) else value, field))
    except OverflowError:
        raise InvalidError(f"{field} lies outside the years 1 to 9999.", field) from None


def read_message_time_us(value: object) -> int:
    """Read an `eta` or an `expires` as a worker does, for which a time without a zone is in UTC."""
    return to_us(maybe_make_aware(maybe_iso8601(value)))


def read_local_instant(value: str | datetime, zone: tzinfo, field: str) -> datetime:
    """Read a time. One without an offset is on the clock of `zone`, which must show it just once."""
    at = parse_time(value, field) if isinstance(value, str) else value
    if at.tzinfo is None:
        at = at.replace(tzinfo=zone)
        if at.utcoffset() != at.replace(fold=1).utcoffset():
            raise InvalidError(
                f"{field} is {at:%Y-%m-%d %H:%M}, which the clocks of {zone} skip or repeat. "
                f"Add an offset, as in {at.isoformat()}.",
                field,
            )
    return read_instant(at, field)


def to_datetime(instant_us: int) -> datetime:
    """Convert an instant to a datetime in UTC."""
    return _EPOCH + timedelta(microseconds=instant_us)


def optional_us(instant: datetime | None, field: str = "at") -> int | None:
    return None if instant is None else to_us(instant, field)


def optional_datetime(instant_us: int | None) -> datetime | None:
    return None if instant_us is None else to_datetime(instant_us)


def is_held(next_check_us: int | None) -> bool:
    """Whether a row's next check is no time at all, but the mark of a hold that keeps it back."""
    return next_check_us is not None and next_check_us >= HELD_US


def parse_time(text: str, field: str) -> datetime:
    """Read ISO 8601 text, with or without an offset."""
    try:
        return isoparse(text.strip())
    except (ValueError, OverflowError):
        raise InvalidError(
            f"{field} is {text!r}, which is not a time such as '2030-01-31T09:00:00Z'.", field
        ) from None
