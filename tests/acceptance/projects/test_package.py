"""What a user gets from the built wheel, and is told without an extra."""

import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from celery import Celery

from celery_wheel import ConfigError, Wheel, WheelScheduler

ROOT = Path(__file__).parents[3]


def test_the_wheel_holds_every_file_of_the_packages_and_no_other(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)

    with ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    sources = (
        path for package in ("celery_wheel", "pytest_celery_wheel") for path in (ROOT / package).rglob("*")
    )
    assert packed == {
        path.relative_to(ROOT).as_posix()
        for path in sources
        if path.is_file() and path.parent.name != "__pycache__"
    }
    for needed in (
        "py.typed",
        "store/migrations/versions/0001",
        "flower/web/templates/",
        "flower/web/static/",
    ):
        assert any(name.startswith(f"celery_wheel/{needed}") for name in packed)


def test_a_redis_broker_without_its_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)

    with pytest.raises(SystemExit, match=r"celery-wheel\[redis\]"):
        WheelScheduler(Celery(broker="redis://127.0.0.1:1", set_as_current=False))


def test_postgresql_without_its_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "celery_wheel.db.drivers.postgresql", raising=False)
    app = Celery(set_as_current=False)
    app.conf.wheel_url = "postgresql://127.0.0.1:1/wheel"

    with pytest.raises(ConfigError, match=r"celery-wheel\[postgresql\]"):
        Wheel(app).schedules.list()
