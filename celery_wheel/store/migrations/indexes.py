"""Builds the indexes that a migration has left out, because their tables are large and in use.

Only PostgreSQL needs this. It builds an index beside writers only outside a transaction, and so outside a migration.
Until then a query that wants the index is merely slower.
"""

import logging

from sqlalchemy import Connection, Index, text
from sqlalchemy.schema import CreateIndex

from celery_wheel.store.schema import metadata

logger = logging.getLogger(__name__)

# The build that a crashed process began goes on in the server, and a pooler allows no lock that outlasts a statement.
# So the server is asked what is under way. Should two begin at once, it fails one of them, which is tried again.
_STATE = text(
    """
    SELECT
        ARRAY(SELECT name FROM unnest(CAST(:names AS text[])) name WHERE NOT EXISTS (
            SELECT FROM pg_index WHERE indexrelid = to_regclass(name) AND indisvalid
        )),
        EXISTS (
            SELECT FROM pg_stat_progress_create_index
            WHERE datname = current_database() AND CAST(CAST(relid AS regclass) AS text) = ANY(CAST(:tables AS text[]))
        )
    """
)


def build_missing(connection: Connection) -> bool:
    """Build each index that is missing or half built. Returns False if it must wait for another process's build."""
    if connection.dialect.name != "postgresql":
        return True
    declared = {str(index.name): index for table in metadata.sorted_tables for index in table.indexes}
    while True:
        asked = {"names": sorted(declared), "tables": list(metadata.tables)}
        missing, is_under_way = connection.execute(_STATE, asked).one()
        if not missing or is_under_way:
            return not missing
        _build(connection, declared[missing[0]])


def _build(connection: Connection, index: Index) -> None:
    logger.info("Building the index %s, while its table stays in use.", index.name)
    # A build that was broken off leaves an index that is kept up to date and never used.
    connection.exec_driver_sql(f"DROP INDEX CONCURRENTLY IF EXISTS {index.name}")
    statement = str(CreateIndex(index, if_not_exists=True).compile(connection))
    connection.exec_driver_sql(statement.replace("INDEX", "INDEX CONCURRENTLY", 1))
