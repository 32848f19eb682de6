"""The `wheel_*` settings of a Celery app, read and checked in one place."""

import os
import sys
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, SecretStr, field_validator, model_validator

from celery_wheel.base.errors import ConfigError, InvalidError, suggest
from celery_wheel.base.validation import SHORT_NAME, Model, Seconds, validate
from celery_wheel.settings.alerts import Alerts
from celery_wheel.settings.connections import Connection
from celery_wheel.settings.limits import Limits
from celery_wheel.settings.pools import Pools
from celery_wheel.settings.zookeeper import ZooKeeperOptions

if TYPE_CHECKING:
    from celery import Celery

_PREFIXES = ("celery_wheel_", "wheel_")


class Settings(Model):
    """All settings, checked. Each field is the setting of that name with `wheel_` before it.

    The manual's page of settings is made from the descriptions, which are Markdown.
    """

    url: tuple[SecretStr, ...] = Field(
        (),
        description="The URL of the database that holds schedules and runs, or a list of [several]"
        "(databases.md#several-databases). Setting it switches on the worker's and Flower's parts.",
    )
    engine_options: dict[str, Any] = Field(
        {},
        repr=False,
        description="Keywords for SQLAlchemy's `create_engine`, such as those for [TLS]"
        "(databases.md#tls-and-engine-options) and pool sizes.",
    )
    django_database: str | None = Field(
        None, description="An alias in [Django's](django.md) `DATABASES` to use in place of `wheel_url`."
    )
    database_timeout: Annotated[Seconds, Field(gt=0)] | None = Field(
        2,
        description="How long a countdown, `delay`, `cancel` or `workflows.start` waits for a [sick database]"
        "(databases.md#when-the-database-is-sick). With `None` they wait as long as other calls do.",
    )
    namespace: str = Field(
        "default",
        pattern=f"^{SHORT_NAME}$",
        description="The name that separates apps which share a database or a ZooKeeper ensemble.",
    )
    zookeeper: str | None = Field(
        None,
        description="ZooKeeper's hosts and an optional path, with which all [nodes](cluster.md) share the work. "
        "Without it, one node is active and the rest stand by.",
    )
    zookeeper_options: ZooKeeperOptions = Field(
        default_factory=ZooKeeperOptions,
        description="The options for [authentication and TLS](cluster.md#settings) with ZooKeeper.",
    )
    session_timeout: Annotated[Seconds, Field(ge=1)] = Field(
        6,
        description="The silence after which a node counts as dead. Its overdue work is [taken over]"
        "(cluster.md#how-a-takeover-works) sooner than that.",
    )
    weight: float = Field(
        1,
        gt=0,
        allow_inf_nan=False,
        description="This node's capacity beside the others', by which work is [balanced]"
        "(cluster.md#how-work-is-balanced).",
    )
    node_address: str | None = Field(
        None, description="The host and port at which a node serves [probes and metrics](health.md)."
    )
    heartbeat_interval: Annotated[Seconds, Field(gt=0)] = Field(
        5,
        description="How often a worker says that it is alive. Three misses make it [dead](runs.md#dead-workers).",
    )
    delay_threshold: Seconds | None = Field(
        5, description="A countdown of at least this length is [stored](delays.md). With `None`, none is."
    )
    history: Seconds = Field(86_400, description="How long runs that ended well are kept.")
    failure_history: Seconds = Field(
        30 * 86_400, description="How long failed, lost and missed runs are kept."
    )
    follow: Literal["django-celery-beat"] | None = Field(
        None,
        description='With `"django-celery-beat"`, that package\'s tables are a live source of schedules, so '
        "[its admin keeps working](switching.md#from-django-celery-beat-keeping-its-admin).",
    )
    pools: Pools = Field(default_factory=dict, description="The [pools](pools.md) of workers, by name.")
    limits: Limits = Field(
        default_factory=dict,
        description="The [limits](limits.md) that all workers share, by name.",
    )
    connections: dict[str, Connection] = Field(
        default_factory=dict, description="The services that the [HTTP task](http.md) may call, by name."
    )
    alerts: Alerts | None = Field(
        None, description="The connection and path to which a node posts [alerts](alerts.md) about runs."
    )

    @field_validator("url", mode="before")
    @classmethod
    def _one_or_many(cls, url: Any) -> object:
        urls = url if type(url) in (list, tuple) else [url] if url else []
        # SQLAlchemy's own URL, such as `engine.url`, hides its password when it is made text.
        return [one.render_as_string(False) if hasattr(one, "render_as_string") else one for one in urls]

    @field_validator("django_database", "zookeeper", "node_address", "follow", "alerts", mode="before")
    @classmethod
    def _blank_is_unset(cls, value: object) -> object:
        return value or None

    @field_validator("follow")
    @classmethod
    def _following_needs_django(cls, follow: str | None) -> str | None:
        if follow and not uses_django():
            raise ValueError("it needs Django's settings, to find the tables. Set DJANGO_SETTINGS_MODULE.")
        return follow

    @model_validator(mode="after")
    def _shared_parts_need_a_shared_store(self) -> "Settings":
        for name in ("zookeeper", "pools", "limits"):
            if getattr(self, name) and not self.url:
                raise ValueError(
                    f"wheel_{name} is set but wheel_url is not. "
                    "Set wheel_url to a database that every node and worker can reach."
                )
        return self

    @model_validator(mode="after")
    def _alerts_can_be_posted(self) -> "Settings":
        if self.alerts:
            self.alerts.check_against(self.connections)
        return self


def read_settings(app: "Celery") -> Settings:
    """Read an app's settings. Raises `ConfigError` for one that is unknown or wrong."""
    namespace = f"{app.namespace.lower().rstrip('_')}_wheel_" if app.namespace else "wheel_"
    app.conf.get("wheel_url")  # Celery loads its configuration at the first look-up.
    values = {}
    # Later maps are Celery's defaults and the config object; earlier ones override them.
    for source in reversed(app.conf.maps):
        for key in list(source):
            prefix = next((p for p in (namespace, *_PREFIXES) if str(key).lower().startswith(p)), None)
            if prefix is None:
                continue
            name = key[len(prefix) :].lower()
            if name not in Settings.model_fields:
                # Celery is often given all of a site's settings, and a shop's WHEEL_SIZES is none of ours.
                if key.startswith("WHEEL_") and not suggest(name, Settings.model_fields):
                    continue
                spell = str.upper if key.isupper() else str.lower
                known = (spell(prefix + field) for field in Settings.model_fields)
                raise ConfigError(f"{key} is not a setting of celery_wheel.{suggest(key, known)}")
            values[name] = source[key]
    if alias := values.get("django_database"):
        values |= _from_django(alias, values)
    try:
        return validate(Settings, values, prefix="wheel_")
    except InvalidError as error:
        raise ConfigError(str(error)) from None


def _from_django(alias: object, values: dict[str, Any]) -> dict[str, Any]:
    if values.get("url"):
        raise ConfigError("wheel_url and wheel_django_database are both set. Remove one.")
    url, arguments = django_database(alias, "wheel_django_database")
    options = values.get("engine_options") or {}
    return {
        "url": url,
        "engine_options": {**options, "connect_args": {**arguments, **options.get("connect_args", {})}},
    }


def django_database(alias: object, setting: str) -> tuple[str, dict[str, Any]]:
    """Return the URL and the driver's arguments for an alias in Django's `DATABASES`."""
    from celery_wheel.settings.django_databases import translate

    if not uses_django():
        raise ConfigError(f"{setting} needs Django's settings. Set DJANGO_SETTINGS_MODULE.")
    from django.db import connections

    if not isinstance(alias, str) or alias not in connections:
        raise ConfigError(
            f"{setting} is {alias!r}, which is not in DATABASES.{suggest(str(alias), connections)}"
        )
    return translate(alias, connections[alias].vendor, connections[alias].settings_dict)


def uses_django() -> bool:
    """Whether this process has Django and settings for it. It imports nothing."""
    conf = sys.modules.get("django.conf")
    return bool(conf and (conf.settings.configured or os.environ.get(conf.ENVIRONMENT_VARIABLE)))


def has_django_celery_beat() -> bool:
    """Whether django-celery-beat is among Django's installed apps."""
    return "django_celery_beat.models" in sys.modules
