"""A release is several tasks: `wheel.workflows.start("release", {"video": 7})`."""

from video.app import app, wheel
from video.broadcasts import REGIONS
from video.journal import note


@app.task
def encode(video: int) -> str:
    note(f"Encoded video {video}")
    return f"{video}.mp4"


@app.task
def review(video: int) -> None:
    note(f"Reviewed video {video}")


@app.task
def publish(region: str, encode: str) -> None:
    """A parameter that is named after a needed step gets its result."""
    note(f"Published {encode} in {region}")


wheel.workflow(
    "release",
    {
        "encode": {"task": encode, "retries": 3, "timeout": "2h"},
        "review": {"task": review},
        **{
            f"publish {region}": {"task": publish, "args": [region], "needs": ["encode", "review"]}
            for region in REGIONS
        },
    },
)
