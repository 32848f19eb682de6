from django.contrib import admin
from django.db import transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_POST
from video.orders import PAY_WITHIN, cancel_unpaid

from celery_wheel.contrib.django import wheel
from django_site.models import Order, settle


@require_POST
@transaction.atomic
def place(request):
    """The order and its deadline are stored together, or neither is."""
    order = Order.objects.create()
    wheel.delay(cancel_unpaid.s(order.pk), after=PAY_WITHIN, key=f"order:{order.pk}")
    return show(request, order.pk, status=201)


@require_POST
@transaction.atomic
def pay(request, order):
    if not settle(order, "paid"):
        return show(request, order, status=409)
    wheel.cancel(key=f"order:{order}")
    return show(request, order)


def show(request, order, status=200):
    return JsonResponse({"id": order, "state": get_object_or_404(Order, pk=order).state}, status=status)


urlpatterns = [
    path("admin/", admin.site.urls),
    path("orders", place),
    path("orders/<int:order>", show),
    path("orders/<int:order>/pay", pay),
]
