"""Noticing that django-celery-beat's rows are still being changed, although nothing follows them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, suppress

from celery_wheel.base.errors import ConfigError, WheelError
from celery_wheel.base.process.service import Service
from celery_wheel.base.wording import show_count
from celery_wheel.context import Context
from celery_wheel.contrib.importers import receipts
from celery_wheel.contrib.importers.adoption import has_changed
from celery_wheel.contrib.importers.django_celery_beat.tables import Tables
from celery_wheel.contrib.importers.importing import arrival_of
from celery_wheel.monitor.checks import Finding
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.definition import CODE_GROUP, FOLLOWED_GROUP

logger = logging.getLogger(__name__)

SOURCE = FOLLOWED_GROUP
_POLL_S = 10.0
# Each comparison reads every row, so it takes at most this share of the time.
_MOST_OF_THE_TIME = 0.02


def drift_warning(context: Context) -> str | None:
    """Say which rows differ from what was imported, if any do. Call it only where the app is installed in Django."""
    store, drafter = context.store, Drafter(context)
    known = dict(store.gather(lambda sql, database: receipts.receipts(sql, database, SOURCE).items()))
    in_code = set(store.gather(schedules.names_in, group=CODE_GROUP))
    with closing(Tables.of_django()) as tables:
        arrivals = [arrival_of(context.app, drafter, entry) for entry in tables.entries(store.now_us())]
    changed = [
        one.name for one in arrivals if has_changed(one, known.pop(one.name, None), one.name in in_code)
    ]
    deleted = [name for name in known if name not in in_code]
    changed += (one.name for one in store.gather(schedules.load, names=deleted))
    mend = f'Set wheel_follow = "{SOURCE}", or run `celery wheel import {SOURCE} --prune`.'
    if followed := store.gather(schedules.names_in, group=FOLLOWED_GROUP):
        return (
            f"{show_count(len(followed), 'schedule')} came from {SOURCE}, which is no longer followed. {mend}"
        )
    if not changed:
        return None
    return (
        f"{SOURCE} has changes that were not imported and have no effect, "
        f"in {show_count(len(changed), 'row')} such as {min(changed)!r}. {mend}"
    )


def findings(context: Context) -> Iterator[Finding]:
    """Check that followed tables can be read, or that others have not changed since the import."""
    try:
        if context.settings.follow:
            with closing(Tables.of_django()) as tables:
                tables.last_change()
            yield Finding("follow", "ok", f"The tables of {SOURCE} can be read.")
        elif warning := drift_warning(context):
            yield Finding("follow", "warning", warning)
    except WheelError as error:
        if context.settings.follow:
            yield Finding("follow", "error", str(error))


class DriftWatcher(Service):
    """Logs `drift_warning` as the node starts, and after each save."""

    def __init__(self, context: Context, is_active: Callable[[], bool]) -> None:
        super().__init__("watch on django-celery-beat")
        self._context, self._is_active = context, is_active
        self._mark: object = self

    def step(self) -> float:
        if not self._is_active():
            return 1.0
        # An app that is installed but has no tables has nothing to import.
        with suppress(ConfigError), closing(Tables.of_django()) as tables:
            if (mark := tables.last_change()) != self._mark:
                if warning := drift_warning(self._context):
                    logger.warning("%s", warning)
                self._mark = mark
        return max(_POLL_S, self.busy_s / _MOST_OF_THE_TIME)
