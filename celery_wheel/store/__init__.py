"""What is stored: the tables and their migrations. Released migrations import from here, so it keeps its name."""
