"""The class that `celery beat` runs, and the entries that it finds in code."""
