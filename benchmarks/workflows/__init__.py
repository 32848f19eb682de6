"""Steps, maps and signals."""
