"""A node's health, and the partitions that it owns."""
