import pytest

from celery_wheel.base.errors import ConfigError, InvalidError
from celery_wheel.base.validation import validate
from celery_wheel.settings.zookeeper import ZooKeeperOptions, split_ensemble


@pytest.mark.parametrize(
    ("setting", "parts"),
    [
        ("zk", ("zk", "")),
        ("zk1:2181, zk2.example:2182/my/app/", ("zk1:2181,zk2.example:2182", "/my/app")),
        ("[::1]:2181/", ("[::1]:2181", "")),
    ],
)
def test_hosts_and_chroot_are_told_apart(setting, parts):
    assert split_ensemble(setting) == parts


@pytest.mark.parametrize(
    "setting",
    ["", "zk://a:2181", "a:port", "a:99999", "a,,b", "a/x,b/x", "a/x//y", "a/..", "me:hunter2@a", "a b"],
)
def test_anything_else_is_refused_without_being_shown(setting):
    with pytest.raises(ConfigError, match="wheel_zookeeper is not") as raised:
        split_ensemble(setting)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "mend"),
    [
        ({"username": "a", "password": "hunter2"}, "Give all three"),
        ({"auth": "sasl", "username": "a", "password": ""}, "Give all three"),
        ({"auth": "digest", "username": "a:b", "password": "hunter2"}, "colon"),
        ({"ca_file": "ca.pem"}, "Add 'tls': True"),
        ({"tls": True, "key_file": "key.pem"}, "cert_file is not"),
        ({"pasword": "hunter2"}, "Did you mean 'password'"),
    ],
)
def test_options_that_would_be_ignored_are_refused(options, mend):
    with pytest.raises(InvalidError, match=mend) as raised:
        validate(ZooKeeperOptions, options)
    assert "hunter2" not in str(raised.value)
