"""`wheel_connections`: the outside services that the HTTP task may call, and what a call may say."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.validation import Model, Seconds, validate
from celery_wheel.settings.urls import split_url, url_under

HTTP_TASK = "celery_wheel.http"

_POSITIONAL = ("connection", "method", "path")
_SECRET_HEADERS = {"authorization", "proxy-authorization", "cookie"}
_FRAMING_HEADERS = {"host", "content-length", "transfer-encoding", "accept-encoding", "connection", "upgrade"}


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name):
        raise ValueError("a header's name is letters, digits and dashes, such as 'X-Api-Version'.")
    if name.lower() in _FRAMING_HEADERS:
        raise ValueError(f"the {name} header is set by the task. Leave it out.")
    return name


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        _header_name(name)
        if not (value.isascii() and value.isprintable()):
            raise ValueError(f"the value of {name} must be one line of ASCII text.")
    return {name.lower(): value.strip() for name, value in headers.items()}


def _url(url: str) -> str:
    split_url(url)
    return url


def _base_url(url: str) -> str:
    if re.search("[?# ]", _url(url)) or not url.isascii():
        raise ValueError("a base URL is ASCII, with no space, query or fragment. Give params with each call.")
    return url


HeaderName = Annotated[str, AfterValidator(_header_name)]
Headers = Annotated[dict[str, str], AfterValidator(_headers)]
Timeout = Annotated[Seconds, Field(gt=0, le=86_400)]


class Secret(Model):
    """Where a worker finds a secret. The value itself is never part of the settings."""

    env: str | None = None
    file: Path | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_named_not_given(cls, value: object) -> object:
        if not isinstance(value, Mapping) or set(value) not in ({"env"}, {"file"}):
            raise ValueError("a secret is named, not given. Write {'env': 'NAME'} or {'file': '/path'}.")
        return value

    @model_validator(mode="after")
    def _looks_like_a_name(self) -> "Secret":
        # Errors repeat the name, so this catches {"env": os.environ["NAME"]} before one can.
        if not (self.file.is_absolute() if self.file else re.fullmatch("[A-Z_][A-Z0-9_]*", self.env or "")):
            raise ValueError("env is the upper-case name of a variable, and file is an absolute path.")
        return self


class Bearer(Model):
    """A token that is sent in the Authorization header."""

    type: Literal["bearer"]
    token: Secret


def _username(value: Any) -> object:
    if not isinstance(value, str):
        return validate(Secret, value)
    if ":" in value:
        raise ValueError("a user name cannot hold a colon. Name the password separately.")
    return value


class Basic(Model):
    """A user name and password. Some services take their API key as the user name, with no password."""

    type: Literal["basic"]
    username: Annotated[str | Secret, BeforeValidator(_username)]
    password: Secret | None = None

    @model_validator(mode="after")
    def _has_a_secret(self) -> "Basic":
        if self.password is None and isinstance(self.username, str):
            raise ValueError("name a password, or name the username as a secret if it is an API key.")
        return self


class ApiKey(Model):
    """A key that is sent in a header of the service's choosing."""

    type: Literal["api_key"]
    key: Secret
    header: HeaderName = "X-API-Key"
    prefix: Annotated[str, Field(pattern="^([!-~][ -~]*)?$")] = ""


class OAuth2(Model):
    """A client that gets its tokens by OAuth 2's client credentials grant."""

    type: Literal["oauth2"]
    token_url: Annotated[str, AfterValidator(_url)]
    client_id: str
    client_secret: Secret
    scope: str | None = None
    audience: str | None = None
    client_auth: Literal["basic", "post"] = "basic"


_AUTHS: dict[str, type[Model]] = {"bearer": Bearer, "basic": Basic, "api_key": ApiKey, "oauth2": OAuth2}


def _auth(value: object) -> object:
    # Chosen here and not by pydantic, so that an error speaks of the one kind that was meant.
    if value is None or isinstance(value, Model):
        return value
    kind = str(value.get("type")) if isinstance(value, Mapping) else ""
    if not isinstance(value, Mapping) or kind not in _AUTHS:
        raise ValueError(f"give a dict whose 'type' is one of {', '.join(_AUTHS)}.{suggest(kind, _AUTHS)}")
    return validate(_AUTHS[kind], value)


class Connection(Model):
    """One outside service: its address, how to log in, and the limits and retries of calls to it."""

    base_url: Annotated[str, AfterValidator(_base_url)]
    auth: Annotated[Bearer | Basic | ApiKey | OAuth2 | None, BeforeValidator(_auth)] = None
    headers: Headers = Field(default_factory=dict)
    idempotency_header: HeaderName | None = "Idempotency-Key"
    ca_file: Path | None = None
    timeout: Timeout = 60
    connect_timeout: Timeout = 10
    read_timeout: Timeout = 30
    max_response_bytes: Annotated[int, Field(gt=0, le=2**30, strict=True)] = 2**20
    retries: Annotated[int, Field(ge=0, le=1_000, strict=True)] = 5
    retry_unanswered_writes: bool = False
    backoff: Timeout = 2
    max_backoff: Timeout = 300
    max_retry_after: Timeout = 3_600

    @model_validator(mode="after")
    def _headers_hold_no_secret(self) -> "Connection":
        self.refuse_secret_headers(self.headers)
        return self

    def refuse_secret_headers(self, names: Iterable[str]) -> None:
        """Raise `InvalidError` if any of these lower-case headers would carry a secret."""
        for name in names:
            if name in _SECRET_HEADERS or (
                isinstance(self.auth, ApiKey) and name == self.auth.header.lower()
            ):
                raise InvalidError(
                    f"the {name} header carries a secret, which would be stored and shown. "
                    "Name the secret in the connection's auth instead.",
                    "headers",
                )


def _upper(value: object) -> object:
    return value.upper() if isinstance(value, str) else value


def _fields(fields: dict[str, Any]) -> dict[str, Any]:
    for name, value in fields.items():
        values = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(each, str | int | float) for each in values):
            raise ValueError(f"{name!r} must be text, a number, a boolean, or a list of those.")
    return fields


def _json(value: object) -> object:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"this cannot be sent as JSON: {error}.") from None
    return value


Fields = Annotated[dict[str, Any], AfterValidator(_fields)]


class Call(Model):
    """The arguments of the HTTP task."""

    connection: str
    method: Annotated[
        Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"], BeforeValidator(_upper)
    ] = "GET"
    path: str = ""
    params: Fields | None = None
    headers: Headers | None = None
    json_body: Annotated[Any, AfterValidator(_json)] = Field(default=None, alias="json")
    form: Fields | None = None
    text: str | None = None
    allow_statuses: tuple[Annotated[int, Field(ge=300, le=599)], ...] = ()

    @model_validator(mode="after")
    def _has_at_most_one_body(self) -> "Call":
        bodies = sum(body is not None for body in (self.json_body, self.form, self.text))
        if bodies > 1:
            raise ValueError("a call has one body. Give only one of json, form and text.")
        if bodies and self.method in ("GET", "HEAD"):
            raise ValueError(f"a {self.method} call has no body. Use params, or a method such as POST.")
        return self


def check_call(connections: Mapping[str, Connection], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """Read the arguments of the HTTP task, or raise `InvalidError` for a call that could never be made."""
    if len(args) > len(_POSITIONAL):
        raise InvalidError(f"{HTTP_TASK} takes only connection, method and path by position.", "args")
    positional = dict(zip(_POSITIONAL, args, strict=False))
    if twice := positional.keys() & kwargs.keys():
        raise InvalidError(f"{HTTP_TASK} was given {min(twice)} in both args and kwargs.", "kwargs")
    try:
        call = validate(Call, {**positional, **kwargs})
        _check_against(connections, call)
    except InvalidError as error:
        raise InvalidError(
            f"{HTTP_TASK}: {error}", "args" if error.field in positional else "kwargs"
        ) from None
    return call


def connection_named(connections: Mapping[str, Connection], name: str) -> Connection:
    """Return one of `wheel_connections`, or raise `InvalidError`."""
    if name not in connections:
        mend = suggest(name, connections) or " Add it there."
        raise InvalidError(f"there is no connection {name!r} in wheel_connections.{mend}", "connection")
    return connections[name]


def _check_against(connections: Mapping[str, Connection], call: Call) -> None:
    connection = connection_named(connections, call.connection)
    connection.refuse_secret_headers(call.headers or {})
    try:
        url_under(connection.base_url, call.path)
    except InvalidError as error:
        raise InvalidError(f"path: {error}", "path") from None
