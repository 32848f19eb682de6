"""How `celery worker` and `celery flower` come to load our parts with no change to an app's code.

Celery imports the `celery wheel` command whichever command it runs, and that connects the receivers here. They
import nothing more unless the app has a `wheel_*` setting.
"""

import re
import sys
from typing import Any

from celery import signals
from celery.app import utils

from celery_wheel.base.errors import ConfigError


def connect() -> None:
    signals.celeryd_init.connect(_before_queues_are_chosen, weak=False)
    signals.worker_init.connect(_before_the_pool_starts, weak=False)
    signals.import_modules.connect(_before_flower_listens, weak=False)
    # Celery shows its settings in `inspect conf`, `report` and Flower, but for those that match this pattern.
    hidden = utils.HIDDEN_SETTINGS
    utils.HIDDEN_SETTINGS = re.compile(f"{hidden.pattern}|WHEEL_URL", hidden.flags)


def is_switched_on(app: Any) -> bool:
    """Whether `wheel_url` is set. A wrong setting ends the process, since Celery swallows a receiver's error."""
    app.conf.get("wheel_url")  # Celery loads its configuration at the first look-up.
    if not any("wheel_" in str(key).lower() for source in app.conf.maps for key in list(source)):
        return False
    from celery_wheel.context import Context

    try:
        return bool(Context.of(app).settings.url)
    except ConfigError as error:
        raise SystemExit(str(error)) from None


def _before_queues_are_chosen(instance: Any, **_: object) -> None:
    if is_switched_on(instance.app):
        _switch_on(instance.app)


def _before_the_pool_starts(sender: Any, **_: object) -> None:
    if not is_switched_on(sender.app):
        return
    from celery_wheel.worker.plugin import install

    _switch_on(sender.app)
    # A pool child that is spawned, not forked, builds the app anew and calls its fixups.
    sender.app.fixups = {*sender.app.fixups, f"{__name__}:in_spawned_child"}
    try:
        install(sender)
    except ConfigError as error:
        raise SystemExit(str(error)) from None


def _before_flower_listens(**_: object) -> None:
    # Celery loads Flower for every command if it is installed, so this is no sign yet that Flower will run.
    if "flower.app" in sys.modules:
        from celery_wheel.compat.flower import before_listening

        before_listening(_extend_flower)


def _extend_flower(flower: Any) -> None:
    if is_switched_on(flower.capp):
        from celery_wheel.flower.mounting import mount

        _switch_on(flower.capp)
        mount(flower)


def in_spawned_child(app: Any) -> None:
    signals.import_modules.connect(_before_tasks_are_imported, weak=False)


def _before_tasks_are_imported(sender: Any, **_: object) -> None:
    if is_switched_on(sender):
        _switch_on(sender)


def _switch_on(app: Any) -> None:
    from celery_wheel.context import Context
    from celery_wheel.contrib.http import register
    from celery_wheel.interception import switch_on

    switch_on(Context.of(app))
    register(app)
