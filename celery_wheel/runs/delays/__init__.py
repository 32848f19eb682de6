"""Delays: tasks that wait in the store until they are due."""
