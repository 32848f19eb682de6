"""Claims runs for this worker and records how they end, on threads beside the one that consumes."""
