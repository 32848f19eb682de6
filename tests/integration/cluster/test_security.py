"""Credentials, ACLs and TLS."""

import logging
import subprocess
from pathlib import Path

import pytest
from kazoo.exceptions import NoAuthError

from celery_wheel.base.errors import ConfigError
from celery_wheel.cluster.zookeeper import ClusterError, probe
from tests.integration.cluster.members import (
    Node,
    settings,
    shared,
)
from tests.support import PASSWORD, ZooKeeper, free_port, wait_for
from tests.support.servers.base import unique_name


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """A server that knows one SASL user, and has a second port that demands TLS with a client certificate."""
    folder = tmp_path_factory.mktemp("secure")
    for name in ("server", "client"):
        command = (
            f"openssl req -x509 -nodes -newkey rsa:2048 -subj /CN={name} -keyout {name}.key -out {name}.crt"
        )
        names = ["-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run([*command.split(), *names], cwd=folder, check=True, capture_output=True)
    (folder / "server.pem").write_text(
        (folder / "server.key").read_text() + (folder / "server.crt").read_text()
    )
    (folder / "jaas.conf").write_text(
        f'Server {{ org.apache.zookeeper.server.auth.DigestLoginModule required user_app="{PASSWORD}"; }};'
    )
    config = {
        "authProvider.1": "org.apache.zookeeper.server.auth.SASLAuthenticationProvider",
        "serverCnxnFactory": "org.apache.zookeeper.server.NettyServerCnxnFactory",
        "secureClientPortAddress": "127.0.0.1",
        "secureClientPort": free_port(),
        "ssl.keyStore.location": folder / "server.pem",
        "ssl.trustStore.location": folder / "client.crt",
        "ssl.trustStore.type": "PEM",
    }
    jars = Path("/usr/share/java").glob("netty-*[a-km-z].jar")
    with ZooKeeper(
        config, properties={"java.security.auth.login.config": folder / "jaas.conf"}, jars=jars
    ) as zk:
        zk.tls_port = config["secureClientPort"]
        files = {"ca_file": "server.crt", "cert_file": "client.crt", "key_file": "client.key"}
        zk.tls = {"tls": True} | {option: str(folder / name) for option, name in files.items()}
        yield zk


@pytest.mark.parametrize("auth", ["digest", "sasl"])
def test_credentials_lock_our_znodes_and_reach_no_log(start, secure, stranger, caplog, auth):
    caplog.set_level(1)
    hosts = f"{secure.hosts}/{unique_name()}"
    login = {"auth": auth, "username": "app", "password": PASSWORD}
    shared(start("a", hosts, **login), start("b", hosts, **login))
    for path in ("", "/members", "/assignment"):
        with pytest.raises(NoAuthError):
            stranger(hosts).get(f"/celery_wheel-default{path}")

    wrong = login | {"password": f"{PASSWORD}!"}
    locked_out = start("c", hosts, joined=False, **wrong)
    wait_for(lambda: "username and password" in (locked_out.view.error or ""))
    with pytest.raises(ClusterError, match="username and password") as raised:
        probe(settings(hosts, **wrong), 30)
    wait_for(lambda: any(record.levelno == logging.ERROR for record in caplog.records))
    assert PASSWORD not in f"{caplog.text} {raised.value} {locked_out.views} {settings(hosts, **login)!r}"


def test_credentials_can_be_rolled_out_to_a_running_cluster(start, secure):
    hosts = f"{secure.hosts}/{unique_name()}"
    old = start("old", hosts)
    shared(old)
    shared(start("new", hosts, auth="digest", username="app", password=PASSWORD))
    wait_for(lambda: "denies access" in (old.view.error or ""))


def test_nodes_meet_over_tls(start, secure):
    hosts = f"127.0.0.1:{secure.tls_port}/{unique_name()}"
    shared(*(start(name, hosts, **secure.tls) for name in "abcd"))
    assert probe(settings(hosts, **secure.tls), 30).members == tuple("abcd")


def test_tls_checks_the_servers_name_and_authority_by_default(start, secure):
    by_name = f"localhost:{secure.tls_port}/{unique_name()}"
    misnamed = start("a", by_name, joined=False, **secure.tls)
    unknown = start("b", f"127.0.0.1:{secure.tls_port}", joined=False, **secure.tls | {"ca_file": None})
    wait_for(lambda: "Hostname mismatch" in (misnamed.view.error or ""))
    wait_for(lambda: "CERTIFICATE_VERIFY_FAILED" in (unknown.view.error or ""))
    shared(start("c", by_name, check_hostname=False, **secure.tls))


def test_a_tls_file_that_is_missing_stops_start_up(tmp_path):
    with pytest.raises(ConfigError, match="ca_file"):
        Node(settings("127.0.0.1", tls=True, ca_file=str(tmp_path / "none.pem")), "a", "store")
