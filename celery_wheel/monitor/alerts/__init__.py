"""`wheel_alerts`: gathers incidents into messages, and posts them from a node."""
