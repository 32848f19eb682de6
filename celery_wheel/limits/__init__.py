"""Rates, concurrency by key and fairness across all workers, for tasks that know nothing of them."""
