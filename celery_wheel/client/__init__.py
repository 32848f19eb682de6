"""`Wheel`, the one API that every face calls."""
