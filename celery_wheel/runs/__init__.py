"""Runs: stored executions of tasks, from waiting to their end."""
