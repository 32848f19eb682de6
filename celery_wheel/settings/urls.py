"""Decides which URLs lie under a base URL. No message repeats a URL, since one may hold a password."""

import re
from unicodedata import normalize
from urllib.parse import SplitResult, unquote, urlsplit

from celery_wheel.base.errors import InvalidError

LONGEST_URL = 8_192
_PORTS = {"http": 80, "https": 443}
_MOST_DECODINGS = 4


def split_url(url: str) -> SplitResult:
    """Read an absolute HTTP URL, refusing whatever two parsers might read differently."""
    if len(url) > LONGEST_URL:
        raise InvalidError(f"the URL is longer than {LONGEST_URL} characters.")
    if "\\" in url or not url.isprintable():
        raise InvalidError("the URL holds a backslash or a control character. Percent-encode it.")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in _PORTS and parts.port != 0 and re.fullmatch(r"[\w.:-]+", parts.hostname or "")
    except ValueError:
        valid = False
    if not valid:
        raise InvalidError("this is not a URL such as 'https://api.example.com/v2'.")
    if "@" in parts.netloc:
        raise InvalidError("the URL holds a user name or password. Use the connection's auth instead.")
    if _may_climb(parts.path):
        raise InvalidError("the path has a '.' or '..' segment, plain or encoded. Write it without one.")
    return parts


def check_under(base_url: str, url: str) -> None:
    """Raise `InvalidError` unless `url` lies under the base URL."""
    base, parts = split_url(base_url), split_url(url)
    if _origin(parts) != _origin(base) or not f"{parts.path}/".startswith(f"{base.path.rstrip('/')}/"):
        raise InvalidError(f"it leaves the connection's base URL, {base_url}.")


def url_under(base_url: str, path: str) -> str:
    """Append `path` to the base URL, with or without its leading slash. A whole URL must lie under it."""
    if "#" in path:
        raise InvalidError("what follows '#' would never be sent. Write it as %23.")
    if re.match(r"//|[A-Za-z][A-Za-z0-9+.-]*://", path):
        url = path
    elif not path or path.startswith("?"):
        url = base_url + path
    else:
        url = f"{base_url.rstrip('/')}/{path.removeprefix('/')}"
    check_under(base_url, url)
    return url


def _origin(parts: SplitResult) -> tuple[str, str | None, int]:
    return parts.scheme, parts.hostname, parts.port or _PORTS[parts.scheme]


def _may_climb(path: str) -> bool:
    """Whether any server might read a '.' or '..' segment in this path."""
    # Proxies and servers each decode once more, fold Unicode, trim, or cut a segment at ';' or NUL.
    for _ in range(_MOST_DECODINGS):
        if re.search("%c[01]|%e0%[89]|%u[0-9a-f]{4}", path, re.IGNORECASE):  # '.' and '/' in bad UTF-8
            return True
        decoded = normalize("NFKC", unquote(path))
        if decoded == path:
            return any(piece.strip() in (".", "..") for piece in re.split(r"[/\\;?#\0]", path))
        path = decoded
    return True
