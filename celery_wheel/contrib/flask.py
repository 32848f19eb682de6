"""The Flask extension."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from celery import Celery, Task, shared_task
from celery.local import Proxy
from flask import Flask, current_app, has_app_context

from celery_wheel.api import Wheel
from celery_wheel.base.errors import ConfigError
from celery_wheel.schedules.rules.keywords import check_periodic

# It has all the methods of a `Wheel`, by `__getattr__`.
if TYPE_CHECKING:
    _Face = Wheel
else:
    _Face = object


class FlaskWheel(_Face):
    """Stands for the `Wheel` of the current Flask app, or outside any context, of the latest one.

    It opens nothing until it is used, and a forked process opens connections of its own.
    """

    def __init__(self, app: Flask | None = None) -> None:
        self._latest: Wheel | None = None
        self._entries: list[tuple[Any, Any, dict[str, Any]]] = []
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask, celery: Celery | None = None) -> Celery:
        """Set a Flask app up, and return its Celery app.

        That is the one given, or the one in `app.extensions["celery"]`, or else a new one.
        """
        celery = app.extensions["celery"] = celery or app.extensions.get("celery") or _celery_for(app)
        if "celery_wheel" not in app.extensions:
            wheel = Wheel(celery)
            wheel.context.settings  # noqa: B018 - a wrong setting should stop the start, not a request
            for task, schedule, keywords in self._entries:
                _define(wheel, task, schedule, keywords)
            app.extensions["celery_wheel"] = self._latest = wheel
        return celery

    def periodic(self, schedule: Any, **keywords: Any) -> Callable[[Any], Any]:
        """Define an entry in code, as `Wheel.periodic` does. This can be used before there is an app."""
        check_periodic(schedule, keywords)

        def decorate(target: Any) -> Any:
            task = target if issubclass(type(target), Proxy | Task) else shared_task(target)
            self._entries.append((task, schedule, keywords))
            if self._latest is not None:
                _define(self._latest, task, schedule, keywords)
            return task

        return decorate

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        wheel = current_app.extensions.get("celery_wheel") if has_app_context() else self._latest
        if wheel is None:
            raise ConfigError("The wheel is not set up for this Flask app. Call wheel.init_app(app) first.")
        return getattr(wheel, name)


def _define(wheel: Wheel, task: Any, schedule: Any, keywords: dict[str, Any]) -> None:
    # Several Flask apps may share one Celery app.
    entry = {"schedule": schedule, **keywords}
    if not any(known is task and fields == entry for known, fields in wheel.context.periodic):
        wheel.periodic(schedule, **keywords)(task)


def _celery_for(app: Flask) -> Celery:
    if "CELERY" not in app.config:
        raise ConfigError(
            'app.config has no "CELERY" dict. Load the configuration before wheel.init_app(app).'
        )

    class FlaskTask(Task):  # type: ignore[misc]
        """A task that runs inside the Flask app's context."""

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            with app.app_context():
                # Under a worker or `apply`, the base class would hide the request behind an empty one.
                call = super().__call__ if self.request.called_directly else self.run
                return call(*args, **kwargs)

    celery = Celery(app.name, task_cls=FlaskTask)
    celery.config_from_object(app.config["CELERY"])
    celery.set_default()
    return celery
