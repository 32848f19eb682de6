"""Programmes are licensed by region, for windows in local time."""

from celery_wheel import cron, every
from video.app import app, wheel
from video.journal import note

REGIONS = {"fr": "Europe/Paris", "in": "Asia/Kolkata", "us": "America/Los_Angeles"}


@app.task
def switch(region: str, on_air: bool) -> None:
    note(f"The evening film is {'on' if on_air else 'off'} air in {region}")


for region, zone in REGIONS.items():
    # The licence leaves out each region's public holidays. Opening a window an hour late is pointless.
    wheel.periodic(
        cron("0 20 * * *", tz=zone),
        name=f"open {region}",
        args=[region, True],
        exclude=[f"holidays:{region}"],
        deadline="1h",
    )(switch)
    # Closing a window is owed however late it is.
    wheel.periodic(cron("0 23 * * *", tz=zone), name=f"close {region}", args=[region, False], retries=5)(
        switch
    )


@wheel.periodic(every(seconds=2), priority="critical")
def rotate_stream_keys() -> None:
    note("Rotated the keys of the live streams")
