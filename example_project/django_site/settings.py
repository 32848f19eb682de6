from video import settings as video

SECRET_KEY = "nothing here is signed"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "django_site.views"
INSTALLED_APPS = ["celery_wheel", "django_site"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": video.DATA / "django_site.sqlite3",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}

CELERY_BROKER_URL = video.broker_url
CELERY_BROKER_TRANSPORT = video.broker_transport
CELERY_BROKER_TRANSPORT_OPTIONS = video.broker_transport_options
CELERY_TASK_DEFAULT_QUEUE = "django_site"
CELERY_BEAT_SCHEDULER = "celery_wheel:WheelScheduler"
CELERY_WHEEL_DJANGO_DATABASE = "default"
