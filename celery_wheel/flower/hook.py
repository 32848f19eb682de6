"""Flower has no plug-in interface. This gives it the one hook that we need, and is quick to import."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any


@cache
def before_listening(extend: Callable[[Any], None]) -> None:
    """Have each Flower application passed to `extend` just before it opens its port."""
    from flower.app import Flower

    listen = Flower.start_http_server

    @wraps(listen)
    def start_http_server(flower: Any) -> Any:
        extend(flower)
        return listen(flower)

    Flower.start_http_server = start_http_server
