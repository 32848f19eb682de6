"""A release is several tasks and a person's approval.

run = wheel.workflows.start("release", {"video": 7})
wheel.workflows.signal(run.id, "approved", {"by": "Ada"})  # Or press the button in Flower.
"""

from video.app import app, wheel
from video.broadcasts import REGIONS
from video.journal import note


@app.task
def probe(video: int) -> list[int]:
    """The heights to encode depend on the upload, so they are known only now."""
    return [480, 720, 1080] if video % 2 else [480, 720]


@app.task
def encode(video: int, item: int) -> str:
    """It runs once for each height, which it gets as `item`."""
    note(f"Encoded video {video} at {item}p")
    return f"{video}-{item}p.mp4"


@app.task
def publish(region: str, encode: list[str], approval: object) -> None:
    """A parameter that is named after a needed step gets its result."""
    note(f"Published {', '.join(encode)} in {region}, approved with {approval}")


@app.task
def tidy(video: int, failures: dict[str, str]) -> None:
    """It runs however the release ends: published, failed, never approved or cancelled."""
    note(f"Removed the working files of video {video}" + "".join(f". {why}" for why in failures.values()))


PUBLISHING = {
    f"publish {region}": {"task": publish, "args": [region], "needs": ["encode", "approval"]}
    for region in REGIONS
}
wheel.workflow(
    "release",
    {
        "probe": {"task": probe},
        "encode": {"task": encode, "map": "probe", "retries": 3, "timeout": "2h"},
        "approval": {"wait_for": "approved", "at_most": "3d", "needs": ["encode"]},
        **PUBLISHING,
        "tidy": {"task": tidy, "needs": list(PUBLISHING), "when": "always"},
    },
)
