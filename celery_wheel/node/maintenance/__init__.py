"""A node's periodic repairs and clean-ups."""
