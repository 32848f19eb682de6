"""The page, actions and REST routes of blackouts."""
