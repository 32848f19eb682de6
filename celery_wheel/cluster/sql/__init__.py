"""The SQL of the cluster."""
