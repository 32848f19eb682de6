"""A node's periodic repairs and clean-ups. `loop.Maintenance` runs them all, on one thread for each database."""
