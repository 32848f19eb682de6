"""A distributed, punctual replacement for Celery beat."""
