"""Glue for frameworks and other schedulers."""
