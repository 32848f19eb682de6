"""All message building and publishing."""
