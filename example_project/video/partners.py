"""Work for the studios that are our customers. These are plain tasks: `wheel_limits` in the settings paces them."""

from celery_wheel import every
from video.app import app, wheel
from video.journal import note

NEW_EPISODES = {"Big Studio": 6, "Tiny Films": 1}


@wheel.periodic(every("30s"))
def sync_all() -> None:
    for customer in NEW_EPISODES:
        sync.delay(customer)


@app.task
def sync(customer: str) -> None:
    """Two syncs of one customer never run at once, however each was sent."""
    note(f"Synced the catalogue of {customer}")
    for episode in range(1, NEW_EPISODES[customer] + 1):
        order_subtitles.delay(customer, episode)


@app.task
def order_subtitles(customer: str, episode: int) -> None:
    """The vendor takes one order a second from all our workers, and customers take turns at it."""
    note(f"Ordered subtitles for episode {episode} of {customer}")
