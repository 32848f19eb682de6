"""Translates an entry of Django's `DATABASES` for our own drivers: PyMySQL, psycopg and sqlite3."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from sqlalchemy import URL

from celery_wheel.base.errors import ConfigError

# These are about how Django uses its connections, and not about reaching the server.
_DJANGOS_OWN = frozenset(
    (
        *("assume_role", "client_encoding", "context", "cursor_factory", "isolation_level", "pool"),
        *("prepare_threshold", "server_side_binding"),
        *("charset", "client_flag", "collation", "compress", "conv", "cursorclass", "init_command"),
        *("multi_statements", "sql_mode", "use_unicode"),
    )
)
_MYSQL_SYNONYMS = {"db": "database", "passwd": "password"}
# Whether each of MySQL's modes checks the certificate, and the host's name in it.
_TLS_CHECKS = {"REQUIRED": (False, False), "VERIFY_CA": (True, False), "VERIFY_IDENTITY": (True, True)}


def translate(alias: str, vendor: str, database: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return a URL for an alias, and arguments for the driver that override it as `OPTIONS` do in Django."""
    name, options = str(database["NAME"] or ""), database["OPTIONS"]
    if vendor == "sqlite":
        return _sqlite_url(alias, name).render_as_string(), {}
    if vendor not in ("mysql", "postgresql"):
        raise ConfigError(f"DATABASES[{alias!r}] is {vendor}, but must be MySQL, PostgreSQL or SQLite.")
    arguments = {key: value for key, value in options.items() if key not in _DJANGOS_OWN}
    host, port = str(database["HOST"] or ""), str(database["PORT"] or "")
    if vendor == "mysql":
        arguments = _for_pymysql(alias, arguments)
        if host.startswith("/"):
            arguments, host = {"unix_socket": host, **arguments}, ""
    else:
        if role := options.get("assume_role"):
            escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
            arguments["options"] = f"{arguments.get('options', '')} -c role={escaped}".lstrip()
        if host.startswith(("/", "@")) or "," in host + port:
            # A socket's folder, or a list of hosts, has no place in a URL.
            arguments, host, port = {"host": host, "port": port, **arguments}, "", ""
    if not (name := name or arguments.get("database") or arguments.get("dbname") or ""):
        raise ConfigError(f"DATABASES[{alias!r}] has no NAME. Add it, also where an option file gives it.")
    if port and not port.isdigit():
        raise ConfigError(f"DATABASES[{alias!r}] has the PORT {port!r}, which is not a number.")
    if database["PASSWORD"]:
        # Apart from the URL, which drops a password that has no user.
        arguments.setdefault("password", str(database["PASSWORD"]))
    url = URL.create(vendor, database["USER"] or None, None, host or None, int(port) if port else None, name)
    return url.render_as_string(), arguments


def _sqlite_url(alias: str, name: str) -> URL:
    if name == ":memory:" or "mode=memory" in name:
        # Only Django's own connection can reach it. This URL keeps any other from making a file.
        return URL.create("sqlite", database=f"file:/{alias}", query={"vfs": "memdb", "uri": "true"})
    if name.startswith("file:"):
        name = name.removeprefix("file:").partition("?")[0]
    return URL.create("sqlite", database=name)


def _for_pymysql(alias: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Adapt Django's options, which are written for mysqlclient, to PyMySQL."""
    from pymysql import Connection

    arguments = {_MYSQL_SYNONYMS.get(key, key): value for key, value in options.items()}
    mode = str(arguments.pop("ssl_mode", None) or "PREFERRED").upper()
    if mode in _TLS_CHECKS:
        checks = dict(zip(("verify_mode", "check_hostname"), _TLS_CHECKS[mode], strict=True))
        files = arguments["ssl"] if isinstance(arguments.get("ssl"), Mapping) else {}
        # Without a CA, PyMySQL would silently leave the host's name unchecked.
        if mode == "VERIFY_IDENTITY" and not files.keys() & {"ca", "capath"}:
            raise ConfigError(
                f"DATABASES[{alias!r}] has the ssl_mode {mode}. Add 'ssl': {{'ca': path}} to it."
            )
        arguments["ssl"] = {**files, **checks}
    elif mode == "DISABLED":
        arguments["ssl_disabled"] = True
    elif mode != "PREFERRED":
        raise ConfigError(f"DATABASES[{alias!r}] has the ssl_mode {mode!r}, which MySQL does not have.")
    if unknown := sorted(arguments.keys() - signature(Connection).parameters):
        raise ConfigError(
            f"DATABASES[{alias!r}] has the option {unknown[0]!r}, which PyMySQL does not take. "
            "Give a database URL instead of the alias."
        )
    return arguments
