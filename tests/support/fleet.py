"""A project with tasks that end in every way, and clients of it in the test's own process."""

from celery import Celery

from celery_wheel import Wheel
from celery_wheel.node.maintenance.history import HistoryPruner
from celery_wheel.runs.rules.tickets import Answer, Claim
from celery_wheel.runs.sql import claims
from tests.support.waiting import PATIENT_CALLS, wait_for

TASKS = """
    from celery import signals as celery_signals
    from celery_wheel import signals

    if os.environ.get("WITHOUT_PLUGIN"):
        app.conf.wheel_url = None
    app.conf.wheel_url = os.environ.get("OTHER_WHEEL_URL") or app.conf.wheel_url

    def hold(label):
        record("began", label=label)
        while not os.path.exists(label):
            time.sleep(0.02)
        record("ended", label=label)

    held = app.task(name="held")(hold)
    held_late = app.task(name="held_late", acks_late=True)(hold)

    @app.task(name="echo", bind=True)
    def echo(self, *args):
        request = self.request
        record("echo", args=args, eta=request.eta, headers=request.headers)
        return args[0] if args else None

    @app.task(name="fail")
    def fail():
        record("fail")
        raise ValueError("no good")

    @app.task(name="crash")
    def crash():
        record("crash")
        os._exit(1)

    @app.task(name="retry", bind=True)
    def retry(self, countdown, times=1):
        request = self.request
        record("retry", retries=request.retries, headers=request.headers, priority=request.delivery_info["priority"])
        if request.retries < times:
            raise self.retry(countdown=countdown)
        return "done"

    @app.task(name="held_then_retry", bind=True)
    def held_then_retry(self, label):
        hold(label)
        raise self.retry(countdown=86_400)

    @app.task(name="forward", bind=True)
    def forward(self):
        echo.apply_async(["inherited"], headers=self.request.headers)
        return self.replace(echo.s("replaced").set(headers=self.request.headers))

    for name in ("run_failed", "run_lost"):
        def note(run, name=name, **_):
            record(name, run=run.id, error=run.error)
        getattr(signals, name).connect(note, weak=False)
"""


class Fleet:
    """`wheel` is a client with `Wheel(app)`, and `plain` an app that has never heard of it."""

    def __init__(self, project, wheel_url, broker_url, source="", **settings):
        self.project = project
        settings = {"broker_url": broker_url, "worker_lost_wait": 0.5, **settings}
        ours = {"wheel_url": wheel_url, "wheel_heartbeat_interval": 0.5, "wheel_delay_threshold": 0.5}
        ours |= PATIENT_CALLS
        project.write(TASKS + source, **ours | settings)
        self.app, self.plain = Celery("proj", set_as_current=False), Celery("plain", set_as_current=False)
        self.app.conf.update(ours | settings)
        self.plain.conf.update({name: value for name, value in settings.items() if "wheel" not in name})
        self.wheel = Wheel(self.app)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wheel.context.store.close()
        for app in (self.app, self.plain):
            app.close()

    def start(self, *arguments, **options):
        """A node and a worker, side by side."""
        self.node = self.project.beat()
        worker = self.project.worker(*arguments, **options)
        self.node.wait_for_log("owns 256")
        return worker

    def delay(self, task, *args, **keywords):
        return self.wheel.delay(self.app.signature(task, args), **keywords)

    def wait(self, id, state):
        """Returns the run, once it is in that state."""
        __tracebackhide__ = True

        def read():
            run = self.wheel.runs.get(id)
            assert run.state == state, run
            return run

        return wait_for(read, ignore=(AssertionError, LookupError))

    def release(self, label):
        (self.project.folder / label).touch()

    def began(self, label):
        return sum(entry["label"] == label for entry in self.project.journal("began"))

    def echoed(self):
        return [entry["args"][0] for entry in self.project.journal("echo")]


def claim(database, ticket, worker="w", part=None, **details):
    """Claims a run as a worker would, and returns whether it may start."""
    asked = [Claim(ticket, False, "celery", part=part, **details)]
    rest = database.execute(lambda connection: claims.take_plain(connection, database, asked, worker))
    verdicts = database.transact(lambda connection: claims.settle(connection, database, rest, worker))
    return all(verdict.answer is Answer.START for verdict in verdicts)


def prune(database, settings):
    """Prunes the history once, as a node would."""
    HistoryPruner(database, settings).run()
