"""Apps and recorded messages, for the tests of the broker package."""

from celery import Celery

from celery_wheel.broker.recorder import Recorder
from tests.support.waiting import PATIENT_CALLS


def make_app(broker_url="memory://", **settings):
    app = Celery("recorded", broker=broker_url, set_as_current=False)
    app.conf.update(PATIENT_CALLS | settings if "wheel_url" in settings else settings)

    @app.task(name="echo", shared=False)
    def echo(*args, **kwargs):
        return args

    return app


def record(app, *args, held=False, **options):
    """The messages of one `echo.apply_async(args, **options)`."""
    recorder = Recorder(app, follow_results=False)
    with recorder.record(held=held) as messages:
        app.tasks["echo"].apply_async(args, producer=recorder.producer, **options)
    return messages
