"""Taking over from django-celery-beat and RedBeat. Their data is only ever read."""
