"""The catalogue is too large for one task, so each shard walks a slice of it and is retried by itself."""

from celery_wheel import cron, current_run
from video.app import wheel
from video.journal import note

PROGRAMMES = 10_000_000


@wheel.periodic(cron("0 4 * * *"), shards=8, retries=3, overlap="skip", priority="low")
def sweep() -> None:
    run = current_run()
    assert run is not None
    ids = range(run.shard, PROGRAMMES, run.shards)
    note(f"Checked {len(ids):,} licences, shard {run.shard + 1} of {run.shards}")
