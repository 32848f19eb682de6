"""With no variable set, everything is kept in files under VIDEO_DATA, and no server is needed."""

import os
from pathlib import Path

DATA = Path(os.environ.get("VIDEO_DATA", "video-data")).absolute()
DATA.mkdir(parents=True, exist_ok=True)

imports = [
    "video.broadcasts",
    "video.catalogue",
    "video.marketing",
    "video.orders",
    "video.partners",
    "video.releases",
    "video.reports",
]
timezone = "Europe/Paris"

broker_url = os.environ.get("VIDEO_BROKER_URL", "filesystem://")
broker_transport, broker_transport_options = None, {}
if broker_url == "filesystem://":
    # This broker suits a demo only: it has no priorities, and a crash can lose a message.
    broker_transport = "video.file_broker:Transport"
    (DATA / "messages").mkdir(exist_ok=True)
    broker_transport_options = {
        "data_folder_in": str(DATA / "messages"),
        "data_folder_out": str(DATA / "messages"),
        "control_folder": str(DATA / "control"),
        "polling_interval": 0.02,
    }

beat_scheduler = "celery_wheel:WheelScheduler"
wheel_url = os.environ.get("VIDEO_WHEEL_URL", f"sqlite:///{DATA / 'wheel.sqlite3'}")
wheel_zookeeper = os.environ.get("VIDEO_ZOOKEEPER")

# A flood of pushes or a long report cannot take the slots that a broadcast switch needs. On Redis or RabbitMQ,
# the bulk pool also runs orders and releases from the default pool, ahead of its own less urgent tasks.
wheel_pools = {
    "broadcasts": {"tasks": ["video.broadcasts.*"], "concurrency": 1, "priority": "high"},
    "bulk": {
        "tasks": ["video.marketing.*", "video.reports.*"],
        "concurrency": 2,
        "priority": "low",
        "helps": ["default"],
    },
    "default": {"concurrency": 1},
}

# These hold across all workers. What must wait does so in the database, and takes no slot.
wheel_limits = {
    "subtitle-vendor": {"tasks": ["video.partners.order_subtitles"], "rate": "1/s", "fair_by": "customer"},
    "one-sync-each": {"tasks": ["video.partners.sync"], "concurrency": 1, "per": "customer"},
}

# Entries work as they do in beat, and may also have a policy.
beat_schedule = {
    "trending": {"task": "video.marketing.push", "schedule": 3.0, "args": ["trending"], "deadline": 60},
}
