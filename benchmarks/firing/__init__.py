"""How punctually a node fires, and what that costs."""
