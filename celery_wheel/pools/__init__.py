"""Pools: workers that are bound to the queue of one type of task."""
