"""The pages, actions and REST routes of workflows."""
