"""How settings are found, in each of Celery's styles."""

from types import SimpleNamespace

import pytest
from celery import Celery
from sqlalchemy import make_url

from celery_wheel import ConfigError
from celery_wheel.settings import read_settings

URL = "mysql+pymysql://user:secret@db/wheel"


def settings_of(namespace=None, **values):
    app = Celery(set_as_current=False)
    app.config_from_object(SimpleNamespace(**values), namespace=namespace)
    return read_settings(app)


@pytest.mark.parametrize(
    ("namespace", "name"), [(None, "wheel_url"), (None, "CELERY_WHEEL_URL"), ("CELERY", "CELERY_WHEEL_URL")]
)
@pytest.mark.parametrize("url", [URL, [URL], make_url(URL)])
def test_the_url_is_found_in_every_style(namespace, name, url):
    assert [one.get_secret_value() for one in settings_of(namespace, **{name: url}).url] == [URL]


def test_a_sites_own_setting_is_left_alone_but_a_misspelt_one_of_ours_is_refused():
    assert not settings_of("CELERY", WHEEL_SIZES=[26, 28]).url
    for name in ("CELERY_WHEEL_SIZES", "WHEEL_ULR", "wheel_sizes"):
        with pytest.raises(ConfigError, match=f"{name} is not a setting"):
            settings_of("CELERY", **{name: 1})
