"""The pages and REST routes of limits."""
