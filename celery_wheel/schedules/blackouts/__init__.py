"""Blackouts: named periods that schedules can exclude, and that can be edited at run time."""
