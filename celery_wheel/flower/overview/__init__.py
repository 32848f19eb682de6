"""The overview: what needs a person, and how firings have gone."""
