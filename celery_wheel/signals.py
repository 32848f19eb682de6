"""Celery-style signals to hang alerts on. The sender is the task's name, and receivers must take `**kwargs`."""

from celery.utils.dispatch import Signal

# Sent in the beat process when occurrences are counted as missed. `due_at` is that of the earliest.
run_missed = Signal(name="run_missed", providing_args={"schedule", "due_at", "count"})
