"""The page, banners, actions and REST routes of holds, and the REST routes of groups."""
