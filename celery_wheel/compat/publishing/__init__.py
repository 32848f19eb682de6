"""The private parts of Celery, kombu and the brokers' clients that building and publishing messages rely on."""
