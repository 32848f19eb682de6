"""Reads the secrets of one attempt, and takes them out of whatever the service sends back."""

import html
import os
import re

from celery_wheel.base.errors import ConfigError
from celery_wheel.base.secrets import REDACTED
from celery_wheel.settings.connections import Secret

_LONGEST_SECRET = 65_536
_SHORT_SECRET = 8


class Secrets:
    """The secret values of a call, which must not appear in any result, error or log."""

    def __init__(self) -> None:
        self._values: set[str] = set()
        self._pattern: re.Pattern[str] | None = None

    def read(self, secret: Secret) -> str:
        """Read a secret afresh, so that a rotated file takes effect at the next call."""
        if secret.file:
            place = f"the secret file {secret.file}"
            try:
                with secret.file.open(encoding="utf-8-sig", errors="surrogateescape") as file:
                    value = file.read(_LONGEST_SECRET + 1)
            except OSError as error:
                raise ConfigError(f"{place} cannot be read on this worker: {error.strerror}.") from None
        else:
            place = f"the environment variable {secret.env}"
            value = os.environ.get(str(secret.env), "")
        if not value.strip():
            raise ConfigError(f"{place} is missing or empty on this worker. Put the secret in it.")
        if len(value) > _LONGEST_SECRET or not value.strip().isprintable():
            raise ConfigError(f"{place} must hold only the secret, as one line of at most 64 KiB.")
        return self.hide(value.strip())

    def hide(self, value: str) -> str:
        """Treat `value` as a secret from now on, and return it."""
        self._values.add(value)
        # Longest first, since one secret may begin with another.
        self._pattern = re.compile("|".join(map(_spellings, sorted(self._values, key=len, reverse=True))))
        return value

    def redact(self, text: str) -> str:
        return self._pattern.sub(REDACTED, text) if self._pattern else text


def _spellings(value: str) -> str:
    """Return a pattern for `value` as it is, or escaped for a URL, JSON, HTML or Python."""
    pattern = "".join(char if char.isascii() and char.isalnum() else _escapes(char) for char in value)
    # A password such as "test" must not spoil the word "latest" in a result.
    return pattern if len(value) >= _SHORT_SECRET else rf"(?:(?<![^\W_])|(?<=%..)){pattern}(?![^\W_])"


def _escapes(char: str) -> str:
    forms = (
        "".join(f"%{byte:02x}" for byte in char.encode()),
        "".join(f"%25{byte:02x}" for byte in char.encode()),
        "".join(f"\\x{byte:02x}" for byte in char.encode()),
        f"\\u{ord(char):04x}",
        f"&#{ord(char)};",
        f"&#x{ord(char):x};",
        html.escape(char),
        "+" if char == " " else f"\\{char}",
        char,
    )
    return f"(?i:{'|'.join(map(re.escape, dict.fromkeys(forms)))})"
