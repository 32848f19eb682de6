import pytest
from celery import Celery

from celery_wheel.base.errors import ConfigError, InvalidError
from celery_wheel.settings import read_settings
from celery_wheel.settings.connections import check_call
from celery_wheel.settings.urls import url_under

BASE = "https://api.example.com/v2"
KEY = {"type": "api_key", "key": {"env": "PARTNER_KEY"}}


def connections(**options):
    app = Celery(set_as_current=False)
    app.conf.wheel_connections = {"partner": {"base_url": BASE, **options}}
    return read_settings(app).connections


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"auth": {"type": "bearer", "token": "hunter2"}}, "token: a secret is named, not given"),
        ({"auth": {"type": "bearer", "token": {"value": "hunter2"}}}, "a secret is named, not given"),
        ({"auth": {"type": "bearer", "token": {"env": "hunter2"}}}, "upper-case name"),
        ({"auth": {"type": "bearer", "token": {"file": "hunter2"}}}, "absolute path"),
        ({"auth": {"type": "oauth"}}, "Did you mean 'oauth2'"),
        ({"auth": {**KEY, "heder": "X-Key"}}, "Did you mean 'header'"),
        ({"auth": {"type": "basic", "username": "hunter2"}}, "name a password"),
        ({"auth": {"type": "basic", "username": "ann:hunter2"}}, "cannot hold a colon"),
        ({"auth": ("ann", "hunter2")}, "give a dict"),
        ({"base_url": "https://ann:hunter2@api.example.com"}, "user name or password"),
        ({"base_url": f"{BASE}?key=hunter2"}, "no space, query or fragment"),
        ({"base_url": "api.example.com"}, "not a URL"),
        ({"base_url": "https://api.example.com:port"}, "not a URL"),
        ({"headers": {"Authorization": "Bearer hunter2"}}, "carries a secret"),
        ({"auth": KEY, "headers": {"x-api-key": "hunter2"}}, "carries a secret"),
        ({"timeout": 0}, "timeout: the value should be greater than 0"),
        ({"retrys": 1}, "Did you mean 'retries'"),
    ],
)
def test_a_bad_connection_is_refused_without_repeating_a_secret(options, message):
    with pytest.raises(ConfigError, match=rf"wheel_connections\.partner.*{message}") as caught:
        connections(**options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("path", "url"),
    [
        ("", BASE),
        ("/", f"{BASE}/"),
        ("?page=2", f"{BASE}?page=2"),
        ("orders", f"{BASE}/orders"),
        ("/orders?next=../x", f"{BASE}/orders?next=../x"),
        ("jobs:run", f"{BASE}/jobs:run"),
        ("projects/group%2Fname/v1..v2/.well-known", f"{BASE}/projects/group%2Fname/v1..v2/.well-known"),
        ("@other.example", f"{BASE}/@other.example"),
        ("https://API.example.com:443/v2/orders", "https://API.example.com:443/v2/orders"),
    ],
)
def test_a_path_is_appended_to_the_base_url(path, url):
    assert url_under(BASE, path) == url


@pytest.mark.parametrize(
    "path",
    [
        *("..", "/../admin", "a/../../admin", "%2e%2E/admin", "..%2fadmin", "%252e%252e/admin", "..;/admin"),
        *("..\\admin", "..%5cadmin", ".\t./admin", "..%20/admin", "..%00/admin", "%c0%ae%c0%ae/admin"),
        *("\uff0e\uff0e/admin", "%25252525252e/admin", "a\r\nHost: b", "a#b", "a" * 9000),
        "//other.example/v2",
        "https://other.example/v2",
        "http://api.example.com/v2",
        "https://api.example.com:8443/v2",
        "https://api.example.com/v2-admin",
        "https://api.example.com.other.example/v2",
        "https://api.example.com@other.example/v2",
        "file:///v2",
    ],
    ids=lambda path: ascii(path[:50]),
)
def test_a_path_that_may_leave_the_base_url_is_refused(path):
    with pytest.raises(InvalidError, match="path: "):
        check_call(connections(), ["partner", "GET", path], {})


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (["partnr"], {}, "no connection 'partnr' in wheel_connections. Did you mean 'partner'"),
        ([], {}, "connection: this is required"),
        (["partner", "PSOT"], {}, "Did you mean 'POST'"),
        (["partner"], {"parms": {}}, "Did you mean 'params'"),
        (["partner"], {"connection": "partner"}, "both args and kwargs"),
        (["partner", "GET", "/", {}], {}, "by position"),
        (["partner"], {"json": {}}, "a GET call has no body"),
        (["partner", "PUT"], {"json": {}, "text": ""}, "one body"),
        (["partner", "PUT"], {"json": {"a": {1}}}, "json: this cannot be sent as JSON"),
        (["partner", "PUT"], {"json": {"a": float("nan")}}, "json: this cannot be sent as JSON"),
        (["partner"], {"params": {"a": {"b": 1}}}, "'a' must be text"),
        (["partner"], {"headers": {"Host": "other.example"}}, "set by the task"),
        (["partner"], {"headers": {"X-Note": "a\r\nb: c"}}, "one line"),
        (["partner"], {"headers": {"X-API-KEY": "k"}}, "carries a secret"),
    ],
)
def test_a_bad_call_is_refused_by_name(args, kwargs, message):
    with pytest.raises(InvalidError, match=message):
        check_call(connections(auth=KEY), args, kwargs)


def test_a_call_is_read_from_args_and_kwargs():
    call = check_call(connections(), ["partner", "post"], {"path": "/orders", "json": {"ids": (7,)}})
    assert (call.method, call.path, call.json_body) == ("POST", "/orders", {"ids": (7,)})
