"""The SQL of incidents, and of the expectations by which a run becomes overdue."""
