from django.db import models
from video import orders


class Order(models.Model):
    state = models.CharField(max_length=10, default="unpaid")


def settle(order: int, state: str) -> bool:
    """Of a payment and a cancellation that come together, only one succeeds."""
    return bool(Order.objects.filter(pk=order, state="unpaid").update(state=state))


orders.settle = settle
