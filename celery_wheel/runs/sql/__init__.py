"""The SQL of runs."""
