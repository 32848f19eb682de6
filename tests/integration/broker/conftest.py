import contextlib
import subprocess

import pytest

from celery_wheel.broker.publisher import Publisher


@pytest.fixture
def publisher_for(closing):
    """Opens a publisher for an app. Both are closed when the test ends."""
    return lambda app, **options: closing(contextlib.closing(Publisher(closing(app), **options)))


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """The path of a self-signed certificate for 127.0.0.1, and that of its key."""
    folder = tmp_path_factory.mktemp("tls")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -out cert.pem -keyout key.pem"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *names], cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"
