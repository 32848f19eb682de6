"""The decisions of limits. They do no I/O, and time is an argument."""
