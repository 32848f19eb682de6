import pytest

from celery_wheel import ConfigError
from celery_wheel.db.engine import parse_url
from celery_wheel.settings.django_databases import translate


def translated(vendor, **database):
    blank = {"NAME": "shop", "USER": "", "PASSWORD": "", "HOST": "", "PORT": "", "OPTIONS": {}}
    url, arguments = translate("default", vendor, blank | database)
    return parse_url(url), arguments


def test_a_server_and_its_account_are_carried_over_whatever_characters_they_hold():
    url, arguments = translated("mysql", USER="a@b", PASSWORD="p@:/%", HOST="::1", PORT="3307")
    assert (url.username, url.host, url.port, url.database) == ("a@b", "::1", 3307, "shop")
    assert arguments == {"password": "p@:/%"}


@pytest.mark.parametrize(
    ("vendor", "database", "expected"),
    [
        ("mysql", {"HOST": "/run/db.sock"}, {"unix_socket": "/run/db.sock"}),
        ("mysql", {"OPTIONS": {"passwd": "p", "charset": "latin1", "init_command": "x"}}, {"password": "p"}),
        ("mysql", {"OPTIONS": {"ssl_mode": "DISABLED"}}, {"ssl_disabled": True}),
        (
            "mysql",
            {"OPTIONS": {"ssl_mode": "REQUIRED"}},
            {"ssl": {"verify_mode": False, "check_hostname": False}},
        ),
        (
            "mysql",
            {"OPTIONS": {"ssl_mode": "VERIFY_IDENTITY", "ssl": {"ca": "ca.pem"}}},
            {"ssl": {"ca": "ca.pem", "verify_mode": True, "check_hostname": True}},
        ),
        ("postgresql", {"HOST": "/run/db"}, {"host": "/run/db", "port": ""}),
        ("postgresql", {"HOST": "a,b", "PORT": "1,2"}, {"host": "a,b", "port": "1,2"}),
        ("postgresql", {"OPTIONS": {"sslmode": "verify-full", "pool": True}}, {"sslmode": "verify-full"}),
        (
            "postgresql",
            {"OPTIONS": {"assume_role": "a b", "options": "-c search_path=s"}},
            {"options": "-c search_path=s -c role=a\\ b"},
        ),
    ],
)
def test_sockets_options_and_tls_reach_the_driver(vendor, database, expected):
    url, arguments = translated(vendor, **database)
    assert (url.host, arguments) == (None, expected)


@pytest.mark.parametrize(
    ("vendor", "database", "words"),
    [
        ("oracle", {}, "must be MySQL"),
        ("mysql", {"NAME": ""}, "has no NAME"),
        ("mysql", {"PORT": "x"}, "not a number"),
        ("mysql", {"OPTIONS": {"auth_plugin": "x"}}, "'auth_plugin'"),
        ("mysql", {"OPTIONS": {"ssl_mode": "VERIFY_IDENTITY"}}, "'ca'"),
        ("mysql", {"OPTIONS": {"ssl_mode": "YES"}}, "does not have"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(vendor, database, words):
    with pytest.raises(ConfigError, match=words):
        translated(vendor, **database)
