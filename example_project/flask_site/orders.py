import sqlite3
from contextlib import closing

from celery import shared_task
from flask import Blueprint, abort, current_app
from video import orders
from video.journal import note

from celery_wheel.contrib.flask import FlaskWheel

wheel = FlaskWheel()
pages = Blueprint("orders", __name__, url_prefix="/orders")


def query(statement: str, *values: object) -> list[tuple]:
    with closing(sqlite3.connect(current_app.config["DATABASE"], isolation_level=None)) as database:
        return database.execute(statement, values).fetchall()


def settle(order: int, state: str) -> bool:
    """Of a payment and a cancellation that come together, only one succeeds."""
    return bool(
        query("UPDATE orders SET state = ? WHERE id = ? AND state = 'unpaid' RETURNING id", state, order)
    )


orders.settle = settle


@pages.post("")
def place():
    [(order,)] = query("INSERT INTO orders (state) VALUES ('unpaid') RETURNING id")
    wheel.delay(orders.cancel_unpaid.s(order), after=orders.PAY_WITHIN, key=f"order:{order}")
    return show(order), 201


@pages.post("/<int:order>/pay")
def pay(order: int):
    if not settle(order, "paid"):
        return show(order), 409
    wheel.cancel(key=f"order:{order}")
    return show(order)


@pages.get("/<int:order>")
def show(order: int):
    [(state,)] = query("SELECT state FROM orders WHERE id = ?", order) or abort(404)
    return {"id": order, "state": state}


@shared_task
def count_sales() -> None:
    [(count,)] = query("SELECT COUNT(*) FROM orders WHERE state = 'paid'")
    note(f"{count} orders have been paid")
