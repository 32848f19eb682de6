"""The last-run times in the schedule file of Celery's own beat."""

import glob
import logging
import shelve
import shutil
import tempfile
from datetime import tzinfo
from pathlib import Path

from celery.beat import PersistentScheduler
from celery.utils.time import maybe_make_aware

from celery_wheel.base.instants import to_us
from celery_wheel.node.beat.entries import stored_name_of

logger = logging.getLogger(__name__)


def last_runs(path: str, zone: tzinfo) -> dict[str, tuple[int, int]]:
    """Read when each entry last ran, and how often it has. The file is left as it is, for a way back."""
    suffixes = (*PersistentScheduler.known_suffixes, "-wal")
    files = [file for file in glob.glob(f"{glob.escape(path)}*") if file.removeprefix(path) in suffixes]
    if not files:
        return {}
    try:
        # A copy, because a beat that is still running holds a lock on the original.
        with tempfile.TemporaryDirectory() as folder:
            for file in files:
                shutil.copy(file, folder)
            with shelve.open(str(Path(folder, Path(path).name)), "r") as shelf:
                entries = dict(shelf.get("entries", {}))
        return {
            stored_name_of(name): (
                to_us(maybe_make_aware(entry.last_run_at, zone, naive_as_utc=False)),
                entry.total_run_count,
            )
            for name, entry in entries.items()
        }
    except Exception as error:  # Unpickling can raise anything, and beat itself starts afresh then.
        logger.warning("Beat's own file %s cannot be read, so every entry starts from now: %r", path, error)
        return {}
