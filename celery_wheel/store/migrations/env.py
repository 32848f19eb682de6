"""Alembic runs this for each upgrade."""

from alembic import context

from celery_wheel.store.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
