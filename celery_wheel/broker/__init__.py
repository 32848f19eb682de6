"""Builds Celery's messages, stores them as bytes, and publishes them.

`recorder` has Celery build a `message` without sending it, and `publisher` sends messages in batches through
one of the `links`. `routing` and `queues` serve the pools, and `checks` finds what cannot work.
"""
