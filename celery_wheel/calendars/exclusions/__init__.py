"""Calendars that leave out weekends, public holidays and blackouts."""
