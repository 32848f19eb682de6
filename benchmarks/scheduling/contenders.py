"""The schedulers under test, each run as a real `celery beat` on the same app.

All log at WARNING, ignore results unless the variant has a backend, and otherwise keep their defaults.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import make_url

from benchmarks.harness import OURS
from benchmarks.scheduling.workloads import SHIFTED_ZONE, TASK, shift_zone
from tests.support import Proxy

_APP = f"""
from celery import signals

from benchmarks.scheduling import storing, workloads


@app.task(name={TASK!r}, shared=False)
def noop(*args):
    pass


@app.task(name="fail", shared=False)
def fail(*args):
    raise ValueError("It was meant to fail.")


@signals.beat_init.connect
def started(**_):
    record("started")
"""

_RECEIVER = """
@signals.before_task_publish.connect
def stamp(headers, **_):
    headers["published_at"] = time.time()
"""

# Each traces every message, and keeps what it would export in memory. With it is the header that it must add.
TRACERS = {
    "Sentry": (
        "sentry-trace",
        """
import sentry_sdk
from sentry_sdk.transport import Transport


class InMemory(Transport):
    envelopes = []

    def capture_envelope(self, envelope):
        self.envelopes.append(envelope)


sentry_sdk.init("http://key@127.0.0.1:1/1", transport=InMemory, traces_sample_rate=1.0)
""",
    ),
    "OpenTelemetry": (
        "traceparent",
        """
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(InMemorySpanExporter()))
CeleryInstrumentor().instrument(tracer_provider=provider)
""",
    ),
}


@dataclass(frozen=True)
class Variant:
    database: str = "mariadb"
    broker: str = "redis"
    receiver: bool = False
    tracer: str | None = None
    argument_bytes: int = 0
    zones: int = 0
    rules: bool = False
    result_backend: bool = False
    events: bool = False
    latency_s: float = 0
    nodes: int = 1


class Contender:
    name = None
    scheduler = None
    store_with = None
    # A guess at what storing and loading cost. A poor one only costs time: the trial is then run again.
    setup_s = 3
    setup_per_entry_s = 0.0005

    def __init__(self, bench, variant, *, minute_starts_at_s=None):
        self.bench = bench
        self.variant = variant
        self.project = bench.project()
        self.project.env["PYTHONPATH"] += f":{Path(__file__).parents[2]}"
        self.broker_url = bench.broker(variant.broker)
        self.nodes = []
        self.peak_mb = 0  # The most memory that a node held, known once it is killed.
        self.settings = {
            "broker_url": self._link(self.broker_url),
            "task_send_sent_event": variant.events,
            "result_backend": bench.broker("redis") if variant.result_backend else None,
            "result_expires": 86_400 if variant.result_backend else None,
            "timezone": "UTC",
        }
        if minute_starts_at_s is not None:
            self.project.env |= shift_zone(self.project.folder, minute_starts_at_s)
            self.settings["timezone"] = SHIFTED_ZONE
        self.source = _APP + (_RECEIVER if variant.receiver else "")
        self.source += TRACERS[variant.tracer][1] if variant.tracer else ""
        self._configure()
        self.project.write(self.source, **self.settings)

    @staticmethod
    def settle_s(count):
        """How long after its start it stands as it would after days of running, with `count` entries ahead."""
        return 1 + count / 4000

    def store(self, workload):
        self.project.python(f"storing.{self.store_with}(app, workloads.{workload!r}.entries())", timeout=3600)

    def launch(self):
        self.nodes = [
            self.project.start("beat", "--loglevel=WARNING", f"--scheduler={self.scheduler}")
            for _ in range(self.variant.nodes)
        ]

    def start(self):
        self.launch()
        for node in self.nodes:
            node.wait_until(lambda: len(self.project.journal("started")) == len(self.nodes), timeout=600)

    def kill(self):
        for node in self.nodes:
            assert node.running, f"{self.name} exited:\n{node.tail()}"
            status = Path(f"/proc/{node.pid}/status").read_text()
            self.peak_mb = max(self.peak_mb, int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6)
            node.kill()

    def logs(self):
        return "\n".join(node.tail() for node in self.nodes)

    def set_up_django(self):
        url = make_url(self._link(self.bench.database("mariadb")))
        parts = {"NAME": url.database, "USER": url.username, "PASSWORD": url.password}
        self.source += f"storing.set_up_django({parts | {'HOST': url.host, 'PORT': url.port}!r})\n"

    def _link(self, url):
        if not self.variant.latency_s:
            return url
        return self.bench.enter(Proxy(url, latency_s=self.variant.latency_s)).url

    def _configure(self):
        pass


class Wheel(Contender):
    name = OURS
    scheduler = "wheel"
    store_with = "in_wheel"
    setup_per_entry_s = 0.00012

    @staticmethod
    def settle_s(count):
        # It looks ahead every few seconds, and builds a burst's messages before they are due.
        return 3 + count / 2500

    def _configure(self):
        self.settings["wheel_url"] = self._link(self.bench.database(self.variant.database))
        if self.variant.database != "sqlite":
            self.settings["wheel_zookeeper"] = self.bench.zookeeper()


class Beat(Contender):
    name = "Celery beat"
    scheduler = "celery.beat:PersistentScheduler"
    setup_s = 1.5

    def store(self, workload):
        self.source += (
            f"app.conf.beat_schedule = {{e.pop('name'): e for e in workloads.{workload!r}.entries()}}"
        )
        self.project.write(self.source, **self.settings)


class RedBeat(Contender):
    name = "RedBeat"
    scheduler = "redbeat:RedBeatScheduler"
    store_with = "in_redbeat"
    setup_s = 2
    setup_per_entry_s = 0.0007

    def _configure(self):
        self.settings["redbeat_redis_url"] = self._link(self.bench.broker("redis"))


class DjangoBeat(Contender):
    name = "django-celery-beat"
    scheduler = "django_celery_beat.schedulers:DatabaseScheduler"
    store_with = "in_django"
    setup_s = 4
    setup_per_entry_s = 0.001

    def _configure(self):
        self.set_up_django()
