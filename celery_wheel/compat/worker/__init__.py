"""The private parts of Celery's worker that we rely on, each wrapped once, for Celery 5.5 to 5.7."""
