"""Unchanged workers run what was recorded, stored and published."""

from datetime import datetime, timedelta, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

TASKS = """
    from celery import chord
    from celery_wheel.broker.message import Message
    from celery_wheel.broker.publisher import Publisher
    from celery_wheel.broker.recorder import Recorder

    @app.task(name="note")
    def note(value):
        record("note", value=value)
        return value

    def relay(signature, **options):
        recorder, publisher = Recorder(app, follow_results=True), Publisher(app)
        with recorder.record() as messages:
            result = signature.apply_async(producer=recorder.producer, **options)
        stored = [Message.from_bytes(each.to_bytes()).with_headers(via="store") for each in messages]
        assert publisher.send([publisher.prepare(stored)]) == {}
        return result
"""


def test_workers_run_every_kind_of_message_in_order_of_priority(project, broker_url, redis_url):
    low, high = (9, 0) if broker_url == redis_url else (0, 9)
    settings = {"broker_url": broker_url, "accept_content": ["json", "pickle"], "task_queue_max_priority": 9}
    project.write(TASKS, result_backend=redis_url, worker_prefetch_multiplier=1, **settings)
    project.write(TASKS, module="old", task_protocol=1, **settings)
    project.python(
        f"relay(note.s('low'), priority={low}); relay(note.s('high'), priority={high})", module="old"
    )
    project.worker("--pool=solo")
    assert [entry["value"] for entry in project.wait_for_journal("note", 2)] == ["high", "low"]
    done = project.python("""
        results = [
            relay(note.s("é"), compression="zlib"),
            relay(note.s(1), serializer="pickle", expires=600),
            relay(note.s(2) | note.s()),
            relay(chord([note.s(3), note.s(4)], note.s())),
        ]
        print([result.get(timeout=60) for result in results])
    """)
    assert done.stdout.strip() == "['é', 1, 2, [3, 4]]"


def test_signed_messages_verify_and_rpc_results_return(project, rabbitmq_url):
    key = rsa.generate_private_key(65537, 2048)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")])
    now, day = datetime.now(timezone.utc), timedelta(days=1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    (project.folder / "cert.pem").write_bytes(certificate.sign(key, hashes.SHA256()).public_bytes(pem))
    (project.folder / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    project.write(
        TASKS + "\n    app.setup_security()",
        broker_url=rabbitmq_url,
        result_backend="rpc://",
        task_serializer="auth",
        result_serializer="auth",
        event_serializer="auth",
        accept_content=["auth"],
        security_key="key",
        security_certificate="cert.pem",
        security_cert_store="*.pem",
    )
    project.worker("--pool=solo")
    done = project.python("""
        result = relay(note.s(7))
        # Answered before anyone asks, so the reply queue has to exist already.
        while '"note"' not in open("journal.jsonl").read():
            time.sleep(0.05)
        print(result.get(timeout=60))
    """)
    assert done.stdout.strip() == "7"


def test_sentry_is_an_observer_and_its_headers_are_recorded(project):
    project.write(TASKS, broker_url="memory://")
    done = project.python("""
        import sentry_sdk
        from sentry_sdk.integrations.celery import CeleryIntegration
        from celery_wheel.broker.observers import building_is_observed

        class Nowhere(sentry_sdk.Transport):
            def capture_envelope(self, envelope):
                pass

        before = building_is_observed(app, "note")
        sentry_sdk.init(transport=Nowhere, integrations=[CeleryIntegration()], default_integrations=False)
        recorder = Recorder(app, follow_results=False)
        with recorder.record() as messages:
            note.apply_async([1], producer=recorder.producer)
        print(before, building_is_observed(app, "note"), "sentry-trace" in messages[0].headers)
    """)
    assert done.stdout.split() == ["False", "True", "True"]
