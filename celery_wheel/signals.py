"""Celery-style signals to hang alerts on. The sender is the task's name, and receivers must take `**kwargs`."""

from celery.utils.dispatch import Signal

# Sent in the beat process when occurrences are counted as missed. `due_at` is that of the earliest.
run_missed = Signal(name="run_missed", providing_args={"schedule", "due_at", "count"})

# Sent once a run has no retry left, in the process that recorded its end: a worker's main process, or beat.
run_failed = Signal(name="run_failed", providing_args={"run"})
run_lost = Signal(name="run_lost", providing_args={"run"})

# Sent in the beat process, once, when a run breaks its `start_within` or `finish_within`. `limit` is that keyword.
run_overdue = Signal(name="run_overdue", providing_args={"run", "limit"})
