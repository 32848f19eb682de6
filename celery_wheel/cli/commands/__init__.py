"""One module for each command of `celery wheel`."""
