"""Status, checks and metrics."""
