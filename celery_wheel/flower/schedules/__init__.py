"""The pages, actions and REST routes of schedules."""
