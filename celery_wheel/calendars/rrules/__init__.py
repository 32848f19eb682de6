"""Recurrence rules, as RFC 5545 defines them."""
