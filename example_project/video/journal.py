"""Stands in for the real work: each task says what it would do, and how late it is."""

import sys
from datetime import datetime, timezone

from celery_wheel import current_run


def note(what: str) -> None:
    now, run = datetime.now(timezone.utc), current_run()
    late = f"{(now - run.due_at).total_seconds() * 1000:5.0f} ms late" if run else ""
    # A worker turns sys.stdout into its log.
    print(f"{now:%H:%M:%S}  {what:<52} {late}", file=sys.__stdout__, flush=True)
