"""The former service, until the node's wiring has moved to `bursts.preparer`."""

from celery_wheel.base.process.service import Service


class Preparer(Service):
    def __init__(self, *_: object) -> None:
        super().__init__()

    def step(self) -> None:
        return None
