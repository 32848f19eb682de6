"""Private servers on free loopback ports."""
