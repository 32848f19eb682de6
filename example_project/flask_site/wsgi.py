"""For both `gunicorn flask_site.wsgi:application` and `celery -A flask_site.wsgi`."""

from flask_site import create_app

application = create_app()
celery = application.extensions["celery"]
