"""Which class would schedule an app, for tools that need its entries from code without running beat."""

from typing import Any

from kombu.utils.imports import symbol_by_name

from celery_wheel.node.beat.scheduler import WheelScheduler

# An app that is switching may still name one of these, whether or not it can be imported.
_PREDECESSORS = ("django_celery_beat.", "redbeat.")


def scheduler_class_of(app: Any) -> type[WheelScheduler]:
    """Return the app's own subclass if `beat_scheduler` names one, and otherwise `WheelScheduler`."""
    chosen = app.conf.beat_scheduler
    if isinstance(chosen, str) and not chosen.isidentifier() and not chosen.startswith(_PREDECESSORS):
        chosen = symbol_by_name(chosen)
    return chosen if isinstance(chosen, type) and issubclass(chosen, WheelScheduler) else WheelScheduler
