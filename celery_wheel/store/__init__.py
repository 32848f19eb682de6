"""All SQL and migrations."""
