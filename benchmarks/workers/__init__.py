"""Delays, tracking, pools and limits."""
