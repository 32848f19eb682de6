"""MariaDB, MySQL, PostgreSQL and PgBouncer."""

import os
import pwd
import signal
from pathlib import Path

import psycopg
import pymysql

from tests.support.servers.base import PASSWORD, USER, Server, program, unique_name

MYSQL_VARIABLE = "WHEEL_TEST_MYSQL"


class Database(Server):
    scheme = None

    def url(self, name):
        return f"{self.scheme}://{USER}:{PASSWORD}@{self.host}:{self.port}/{name}"

    def create_database(self):
        """Make an empty database, and return its SQLAlchemy URL."""
        name = unique_name()
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def execute(self, statement):
        """Run one statement as the administrator, and return its rows."""
        with self._connect() as connection, connection.cursor() as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else []

    def _is_ready(self):
        return self.execute("SELECT 1")


class MariaDB(Database):
    scheme = "mysql+pymysql"
    not_ready = (pymysql.OperationalError,)

    def _connect(self):
        return pymysql.connect(host=self.host, port=self.port, user=USER, password=PASSWORD, autocommit=True)

    def _relaxed(self):
        return {
            "innodb_flush_log_at_trx_commit": 2,  # Survives a kill of the server, though not of the host.
            "innodb_doublewrite": "OFF",
            "innodb_file_per_table": "OFF",
            "innodb_log_file_size": "16M",
            "debug_no_sync": "ON",
        }

    def _options(self, **settings):
        settings = {"datadir": self.data, **({} if self.durable else self._relaxed()), **settings}
        as_root = ["--user=root"] if os.geteuid() == 0 else []
        return ["--no-defaults", *as_root, *(f"--{key}={value}" for key, value in settings.items())]

    def _initialize(self):
        self._run_to_end(
            program("mariadb-install-db"), *self._options(), "--skip-test-db", "--skip-name-resolve"
        )

    def _server(self):
        return program("mariadbd")

    def _spawn(self):
        accounts = self.folder / "accounts.sql"
        accounts.write_text(
            f"CREATE USER IF NOT EXISTS {USER}@'{self.host}' IDENTIFIED BY '{PASSWORD}';\n"
            f"GRANT ALL ON *.* TO {USER}@'{self.host}' WITH GRANT OPTION;\n"
        )
        settings = {
            "bind_address": self.host,
            "port": self.port,
            "socket": self.folder / "socket",
            "pid_file": self.folder / "pid",
            "tmpdir": self.folder,
            "init_file": accounts,
            "skip_name_resolve": "ON",
            "max_connections": 500,
        }
        return self._run(self._server(), *self._options(**settings | self.config))


class MySQL(MariaDB):
    """Oracle's MySQL, from the installation whose folder WHEEL_TEST_MYSQL names."""

    def _relaxed(self):
        return {
            "innodb_flush_log_at_trx_commit": 2,
            "innodb_doublewrite": "OFF",
            "innodb_file_per_table": "OFF",
            "sync_binlog": 0,
        }

    def _options(self, **settings):
        return [*super()._options(**settings), "--loose-mysqlx=OFF"]

    def _initialize(self):
        self._run_to_end(self._server(), *self._options(), "--initialize-insecure")

    def _server(self):
        # Not looked up on PATH, where mysqld is often MariaDB under another name.
        return Path(os.environ[MYSQL_VARIABLE], "bin", "mysqld").absolute()


def mysql_family():
    """The class behind the `mariadb_url` fixture: MySQL if WHEEL_TEST_MYSQL is set, or else MariaDB."""
    return MySQL if os.environ.get(MYSQL_VARIABLE) else MariaDB


class PostgreSQL(Database):
    scheme = "postgresql+psycopg"
    stop_signal = signal.SIGINT  # On SIGTERM it would wait for its clients to leave.
    not_ready = (psycopg.OperationalError,)

    def _connect(self):
        return psycopg.connect(
            host=self.host, port=self.port, user=USER, password=PASSWORD, dbname="postgres", autocommit=True
        )

    def _program(self, name):
        return program(name, *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))

    def _initialize(self):
        password = self.folder / "password"
        password.write_text(PASSWORD)
        password.chmod(0o644)
        options = [
            f"--username={USER}",
            f"--pwfile={password}",
            "--auth=md5",
            "--encoding=UTF8",
            "--locale=C",
        ]
        self._run_to_end(
            self._program("initdb"), *options, "--no-sync", self.data, **_unprivileged(self.folder)
        )

    def _spawn(self):
        settings = {
            "listen_addresses": self.host,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 300,
            "dynamic_shared_memory_type": "mmap",  # In its own folder, so a kill leaves nothing in /dev/shm.
            **({} if self.durable else {"fsync": "off", "full_page_writes": "off"}),
            **self.config,
        }
        options = [f"--{key}={value}" for key, value in settings.items()]
        return self._run(self._program("postgres"), "-D", self.data, *options, **_unprivileged(self.folder))


class PgBouncer(Server):
    """A pooler in front of a `PostgreSQL`, by default in transaction mode."""

    def __init__(self, server, config=None):
        super().__init__(config)
        self._server = server

    def url_for(self, url):
        """The URL of the same database by way of the pooler."""
        return url.replace(f":{self._server.port}/", f":{self.port}/")

    def _spawn(self):
        (self.folder / "users").write_text(f'"{USER}" "{PASSWORD}"\n')
        settings = {
            "listen_addr": self.host,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "md5",
            "auth_file": self.folder / "users",
            "pool_mode": "transaction",
            **self.config,
        }
        lines = ["[databases]", f"* = host={self._server.host} port={self._server.port}", "[pgbouncer]"]
        lines += [f"{key} = {value}" for key, value in settings.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        return self._run(program("pgbouncer"), self.folder / "pgbouncer.ini", **_unprivileged(self.folder))


def _unprivileged(folder):
    """Options for Popen, for a server in this folder that refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
