"""Controls when a worker takes messages from its broker, by reaching into kombu and Celery's consumer.

Celery's prefetch counts unacknowledged messages. Most tasks are acknowledged as they start, so it cannot say
"only for a free slot", and on Redis it costs three round trips for each message. A gate replaces it.

tests/integration/test_redis_gate.py, test_batched_intake.py and test_pools.py run these reaches
against the real libraries.
"""
