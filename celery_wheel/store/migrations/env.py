"""Alembic runs this for each upgrade."""

from alembic import context

from celery_wheel.store.migrations import REVISION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=REVISION_TABLE)
context.run_migrations()
