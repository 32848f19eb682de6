"""Tells whose a message is, since several stores may share one broker."""

from functools import lru_cache

from celery_wheel.base.ids import digest_of


@lru_cache(maxsize=16)
def origin_of(store_id: str, app_name: str | None) -> str:
    """Return the short text that stands for a store and an app. Messages carry it, so it can never change."""
    return f"{digest_of(store_id)[:8]}:{digest_of(app_name or '')[:4]}"


def is_other_store(theirs: object, ours: str | None) -> bool:
    """Whether two origins are both known, and name different stores."""
    if theirs == ours or ours is None or not isinstance(theirs, str):
        return False
    return theirs.partition(":")[0] != ours.partition(":")[0]


def is_same_app(theirs: object, ours: str | None) -> bool:
    """Whether two origins are both known, and come from apps of the same name."""
    return isinstance(theirs, str) and ours is not None and theirs.partition(":")[2] == ours.partition(":")[2]
