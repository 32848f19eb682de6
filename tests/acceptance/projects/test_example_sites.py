import json
import sys
from pathlib import Path

import httpx
import pytest

from tests.support import wait_for
from tests.support.ports import HOST, free_port, is_listening

EXAMPLE = Path(__file__).parents[3] / "example_project"


@pytest.mark.parametrize(
    ("site", "module"), [("django_site", "django_site"), ("flask_site", "flask_site.wsgi")]
)
def test_a_site_cancels_only_the_order_that_is_not_paid(project, redis_url, closing, site, module):
    project.env |= {"PYTHONPATH": str(EXAMPLE), "VIDEO_BROKER_URL": redis_url, "VIDEO_PAY_WITHIN": "1s"}
    if site == "django_site":
        project.execute(sys.executable, "-m", "django", "migrate", "--settings=django_site.settings")
    port = free_port()
    options = ("--preload", "--workers=2", f"--bind={HOST}:{port}", "--no-control-socket")
    server = project.spawn(sys.executable, "-m", "gunicorn", *options, f"{site}.wsgi", name="gunicorn")
    server.wait_until(lambda: is_listening(port), what="gunicorn to listen")
    client = closing(httpx.Client(base_url=f"http://{HOST}:{port}", timeout=60, trust_env=False))

    # No scheduler runs yet, so the payment is in time however slow the machine is.
    paid, unpaid = (client.post("/orders").json()["id"] for _ in range(2))
    assert client.post(f"/orders/{paid}/pay").json()["state"] == "paid"
    project.worker("--beat", module=module, wait=False)

    wait_for(lambda: client.get(f"/orders/{unpaid}").json()["state"] == "cancelled", 60)
    assert client.post(f"/orders/{unpaid}/pay").status_code == 409
    assert client.get(f"/orders/{paid}").json()["state"] == "paid"
    listed = project.run("wheel", "runs", "list", "--state=cancelled", "--json", module=module)
    assert f"order:{paid}" in json.dumps(json.loads(listed.stdout))


def test_a_periodic_task_that_is_added_in_the_admin_fires(project, redis_url, watch):
    project.env |= {"PYTHONPATH": str(EXAMPLE), "VIDEO_BROKER_URL": redis_url}
    project.execute(sys.executable, "-m", "django", "migrate", "--settings=django_site.settings")
    queue = watch(redis_url, "django_site")
    project.beat(module="django_site", scheduler=None)

    project.python(
        """
        __import__("django").setup()
        from django.contrib.auth.models import User
        from django.test import Client
        from django_celery_beat.models import IntervalSchedule

        client = Client(SERVER_NAME="localhost")
        client.force_login(User.objects.create_superuser("staff"))
        interval = IntervalSchedule.objects.create(every=1, period="seconds")
        form = {"name": "tidy", "task": "video.orders.cancel_unpaid", "interval": interval.pk, "enabled": "on"}
        answer = client.post("/admin/django_celery_beat/periodictask/add/", form | {"args": "[7]", "kwargs": "{}"})
        assert answer.status_code == 302, answer.context_data["errors"]
        """,
        module="django_site",
    )

    assert queue.wait(1)[0].args == [7]
