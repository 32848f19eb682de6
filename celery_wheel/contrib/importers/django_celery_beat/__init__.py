"""django-celery-beat as a source of schedules: imported once, or followed while its admin stays in use."""
