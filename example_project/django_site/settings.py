from video import settings as video

SECRET_KEY = "for this example only"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "django_site.views"
INSTALLED_APPS = [
    *(
        f"django.contrib.{name}"
        for name in ("admin", "auth", "contenttypes", "messages", "sessions", "staticfiles")
    ),
    "celery_wheel",
    "django_celery_beat",
    "django_site",
]
# What Django's admin needs.
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "django.template.context_processors.request",
            ]
        },
    }
]
STATIC_URL = "static/"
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
# Staff edit periodic tasks in the admin, under /admin/, and the nodes fire them.
CELERY_WHEEL_FOLLOW = "django-celery-beat"
