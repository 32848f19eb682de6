"""The SQL of limits. It needs a store and a clock, and no worker."""
