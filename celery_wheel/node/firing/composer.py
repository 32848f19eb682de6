"""The former name of the builder, until the node's wiring has moved."""

from celery_wheel.node.firing.builder import MessageBuilder

Composer = MessageBuilder
