"""Hides what looks like a password or a token, in errors and arguments that are kept or shown."""

import re
from typing import Any

REDACTED = "[redacted]"

# How the name of a secret ends. `max_tokens` and `password_length` are not secrets.
_NAME = (
    r"(?:pass(?:word|wd|phrase)|secret|token|(?:api|access|private|secret)[_-]?key"
    r"|authorization|cookie|credentials?)"
)
_IS_NAME = re.compile(rf"{_NAME}\Z", re.IGNORECASE)
# A text that was cut short may lack its closing quote.
_QUOTED = r"""b?(?:'(?:[^'\\\n]|\\.)*'?|"(?:[^"\\\n]|\\.)*"?)"""
# Each pattern's first group stays, and the rest of its match is replaced.
_SECRETS = [
    (re.compile(pattern, re.IGNORECASE), rf"\1{replacement}")
    for pattern, replacement in (
        (r"(://[^\s:/]{0,256}:)[^\s/]{1,2048}(?=@)", REDACTED),
        (rf"""({_NAME}(?:['"]: ?| ?= ?)){_QUOTED}""", f"'{REDACTED}'"),
        (rf"""({_NAME}=)[^\s'"&,;)]+""", REDACTED),
        (r"""((?:authorization|cookie|x-api-key|x-auth-token): )[^\n'"]+""", REDACTED),
        (r"(\bbearer )[\w.~+/=-]{16,}", REDACTED),
    )
]


def names_a_secret(name: object) -> bool:
    return isinstance(name, str) and _IS_NAME.search(name) is not None


def hide_in_text(text: str) -> str:
    """Replace the password of each URL, and each value that follows a name such as `token`."""
    for pattern, replacement in _SECRETS:
        text = pattern.sub(replacement, text)
    return text


def hide_in_json(value: Any) -> Any:
    """Return a copy of JSON values without the secrets in their texts, or under keys such as `password`."""
    if isinstance(value, dict):
        return {key: REDACTED if names_a_secret(key) else hide_in_json(one) for key, one in value.items()}
    if isinstance(value, list):
        return [hide_in_json(one) for one in value]
    return hide_in_text(value) if isinstance(value, str) else value
