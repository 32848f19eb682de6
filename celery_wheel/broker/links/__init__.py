"""The connections that publish: one for Redis, one for RabbitMQ, and one for every other transport."""
