"""The header that proves who is calling, and the OAuth2 tokens of this process."""

import json
import os
import threading
import time
from base64 import b64encode
from dataclasses import dataclass, field
from urllib.parse import quote

from authlib.oauth2.auth import ClientAuth
from authlib.oauth2.rfc6749.parameters import prepare_token_request

from celery_wheel.base.errors import ConfigError
from celery_wheel.contrib.http.errors import HttpError
from celery_wheel.contrib.http.replies import body_of, refusal
from celery_wheel.contrib.http.secrets import Secrets
from celery_wheel.contrib.http.session import Session
from celery_wheel.settings.connections import ApiKey, Basic, Bearer, Connection, OAuth2

_TOKEN_REPLY_BYTES = 2**20
_UNSTATED_LIFE_S = 3_600
_RENEW_EARLY_S = 30


@dataclass(repr=False)
class _Grant:
    """An OAuth2 token, with the secret that it was fetched by and the time to renew it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    client_secret: str = ""
    token: str = ""
    renew_at_s: float = 0


_grants: dict[OAuth2, _Grant] = {}
# A child would otherwise inherit a lock that is held by a thread it does not have.
os.register_at_fork(after_in_child=_grants.clear)


def auth_headers(
    connection: Connection, secrets: Secrets, session: Session, refused: dict[str, str] | None = None
) -> dict[str, str]:
    """Return the headers that log a call in.

    `refused` is what this returned before, if the service answered it with 401."""
    name = "authorization"
    match auth := connection.auth:
        case None:
            return {}
        case Bearer():
            value = f"Bearer {secrets.read(auth.token)}"
        case ApiKey():
            name, value = auth.header.lower(), auth.prefix + secrets.read(auth.key)
        case Basic():
            username = auth.username if isinstance(auth.username, str) else secrets.read(auth.username)
            password = secrets.read(auth.password) if auth.password else ""
            value = f"Basic {secrets.hide(b64encode(f'{username}:{password}'.encode()).decode())}"
        case OAuth2():
            stale = refused[name].removeprefix("Bearer ") if refused else None
            value = f"Bearer {_token(auth, secrets, session, stale)}"
    if not value.isascii():
        raise ConfigError(f"the secret for the {name} header is not ASCII text, so it cannot be sent.")
    return {name: value}


def _token(auth: OAuth2, secrets: Secrets, session: Session, stale: str | None) -> str:
    client_secret = secrets.read(auth.client_secret)
    grant = _grants.setdefault(auth, _Grant())
    # One thread fetches while the others wait, each until its own deadline raises.
    while not grant.lock.acquire(timeout=session.deadline.left_s()):
        pass
    try:
        now_s = time.monotonic()
        if now_s >= grant.renew_at_s or grant.token == stale or grant.client_secret != client_secret:
            grant.token, life_s = _fetch(auth, client_secret, secrets, session)
            grant.client_secret = client_secret
            grant.renew_at_s = now_s + life_s - min(_RENEW_EARLY_S, life_s / 2)
        return secrets.hide(grant.token)
    finally:
        grant.lock.release()


def _fetch(auth: OAuth2, client_secret: str, secrets: Secrets, session: Session) -> tuple[str, float]:
    url, headers, form = ClientAuth(
        auth.client_id, client_secret, f"client_secret_{auth.client_auth}"
    ).prepare(
        "POST",
        auth.token_url,
        {"Accept": "application/json", "Content-Type": "application/x-www-form-urlencoded"},
        prepare_token_request("client_credentials", scope=auth.scope, audience=auth.audience),
    )
    if "Authorization" in headers:
        # RFC 6749 has both parts form-encoded, which only some releases of Authlib do.
        pair = ":".join(quote(part, safe="") for part in (auth.client_id, client_secret))
        headers["Authorization"] = f"Basic {secrets.hide(b64encode(pair.encode()).decode())}"
    try:
        reply = session.send("POST", url, headers, _TOKEN_REPLY_BYTES, content=form)
    except HttpError as error:
        raise type(error)(f"at the token endpoint, {error}") from None
    if not 200 <= reply.status < 300:
        # Only the standard fields are quoted: the rest may hold a token that is not known here.
        body = body_of(reply, secrets)
        fields = body if isinstance(body, dict) else {}
        said = {name: fields[name] for name in ("error", "error_description") if name in fields}
        raise refusal("the token endpoint", reply, said)
    try:
        fields = json.loads(reply.content)
        token, life_s = fields["access_token"], fields.get("expires_in")
        if token and token.isascii() and token.isprintable():
            return token, _UNSTATED_LIFE_S if life_s is None else float(life_s)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise HttpError(f"the token endpoint answered {reply.status} with no usable token. Check token_url.")
