"""What a long-running process needs: services on threads, and its own resource use."""
