"""The types of columns, and the helpers with which every table is declared."""

from typing import Any

from sqlalchemy import (
    Column,
    Dialect,
    Index,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    column,
)
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.compiler import compiles

from celery_wheel.base.text import LONGEST_NAME


class Name(String):
    """Text that compares byte for byte: case, accents and trailing spaces all count."""


@compiles(Name, "mysql", "mariadb")
def _name_in_mysql(name: Name, compiler: Any, **_: object) -> str:
    dialect: Dialect = compiler.dialect
    collation = "utf8mb4_nopad_bin" if getattr(dialect, "is_mariadb", False) else "utf8mb4_0900_bin"
    return f"VARCHAR({name.length}) CHARACTER SET utf8mb4 COLLATE {collation}"


@compiles(Name, "postgresql")
def _name_in_postgresql(name: Name, compiler: Any, **_: object) -> str:
    return f'VARCHAR({name.length}) COLLATE "C"'


def word(length: int) -> String:
    """Return the type of ASCII that we choose or check ourselves, which MySQL indexes and compares more cheaply."""
    return Name(length).with_variant(mysql.VARCHAR(length, charset="ascii", collation="ascii_bin"), "mysql")


NAME = Name(LONGEST_NAME)
ID = word(36)
LONG_TEXT = Text().with_variant(mysql.MEDIUMTEXT(), "mysql")
LONG_BYTES = LargeBinary().with_variant(mysql.MEDIUMBLOB(), "mysql")
OPTIONS: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mysql_charset": "utf8mb4",
    "mysql_row_format": "DYNAMIC",
}

metadata = MetaData()


def define_table(name: str, *parts: Any, keyed_by_namespace: bool = True) -> Table:
    """Declare one of our tables. Each begins with the namespace."""
    namespace = Column("namespace", word(64), primary_key=keyed_by_namespace, nullable=False)
    return Table(f"celery_wheel_{name}", metadata, namespace, *parts, **OPTIONS)


def sparse_index(name: str, nullable: str, *columns: str, unique: bool = False) -> Index:
    """Make an index without the rows in which a column is null. MySQL has no such thing, and lists them all."""
    where = column(nullable).is_not(None)
    return Index(name, *columns, unique=unique, postgresql_where=where, sqlite_where=where)


def next_check_index(table: str, key: str) -> Index:
    """Make the index that finds due rows. Those due together are in key order, so a batch touches few pages."""
    return sparse_index(
        f"celery_wheel_{table}_look", "look_us", "rank", "namespace", "next_check_us", key, "partition"
    )


def required(name: str, kind: Any, default: str | None = None, key: str | None = None) -> Column[Any]:
    """Make a column that cannot be null."""
    return Column(name, kind, nullable=False, server_default=default, key=key)
