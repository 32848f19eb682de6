"""`wheel_zookeeper` and `wheel_zookeeper_options`: where the ensemble is and how nodes authenticate to it."""

import re
from typing import Literal

from pydantic import SecretStr, model_validator

from celery_wheel.base.errors import ConfigError
from celery_wheel.base.validation import Model

_HOST = re.compile(
    r"(?:\[[0-9A-Fa-f:.]+\]|[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)(?::(?P<port>\d{1,5}))?", re.ASCII
)
_CHROOT_PART = re.compile(r"(?!\.\.?$)[!-~]+")


class ZooKeeperOptions(Model):
    """How nodes log in to ZooKeeper, and their TLS files."""

    auth: Literal["digest", "sasl"] | None = None
    username: str | None = None
    password: SecretStr | None = None
    tls: bool = False
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    key_password: SecretStr | None = None
    check_hostname: bool = True

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> "ZooKeeperOptions":
        credentials = (self.auth, self.username, self.password)
        if any(credentials) and not all(credentials):
            raise ValueError("auth ('digest' or 'sasl'), username and password go together. Give all three.")
        if self.auth == "digest" and ":" in str(self.username):
            raise ValueError("ZooKeeper ends a digest username at its first colon. Choose one without.")
        for name in ("ca_file", "cert_file", "key_file", "key_password"):
            if getattr(self, name) and not self.tls:
                raise ValueError(f"{name} is set but tls is not. Add 'tls': True.")
            if getattr(self, name) and name.startswith("key") and not self.cert_file:
                raise ValueError(f"{name} is set but cert_file is not. Give the key's certificate too.")
        return self


def split_ensemble(setting: str) -> tuple[str, str]:
    """Split "zk1:2181,zk2:2181/myapp" into its hosts and its chroot, which may be empty."""
    listed, _, chroot = setting.strip().partition("/")
    hosts = [host.strip() for host in listed.split(",")]
    parts = chroot.rstrip("/").split("/") if chroot else []
    matches = [_HOST.fullmatch(host) for host in hosts]
    if not (
        all(match and 0 < int(match["port"] or 2181) < 65_536 for match in matches)
        and all(_CHROOT_PART.fullmatch(part) and "," not in part for part in parts)
    ):
        # The value is not shown, since a password may have been put in it.
        raise ConfigError(
            "wheel_zookeeper is not a list of hosts with an optional path after the last one. Write it like "
            "'zk1:2181,zk2:2181/myapp', with no scheme. Credentials go in wheel_zookeeper_options."
        )
    return ",".join(hosts), "".join(f"/{part}" for part in parts)
