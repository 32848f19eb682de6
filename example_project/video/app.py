"""The Celery app. Start its parts with `celery -A video.app ...`."""

from celery import Celery

from celery_wheel import Wheel

app = Celery("video")
app.config_from_object("video.settings")
wheel = Wheel(app)
