"""The pure rules of monitoring: what needs a person, and what an alert says."""
