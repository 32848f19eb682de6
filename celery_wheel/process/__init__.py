"""What a long-running process needs: threads, a clock and its own resource use."""
