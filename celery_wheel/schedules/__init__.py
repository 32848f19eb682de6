"""Schedules: named rules that say when to send a task."""
