"""Ways to read and write many rows quickly."""
