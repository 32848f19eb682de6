"""The beat class and the services of a node."""
