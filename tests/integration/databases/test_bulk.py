"""Many rows in one statement arrive exactly as they were given."""

from typing import NamedTuple

import pytest
from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from celery_wheel.base.clock import Clock
from celery_wheel.db.bulk import insert_rows, update_rows
from celery_wheel.db.store import Store
from celery_wheel.settings import Settings
from celery_wheel.store.schema import workflows

TEXTS = ["plain", "", "it's", "back\\slash", "100%s", "€ 😀", "tab\tand\nline", "'); DROP TABLE x; --"]


class Graph(NamedTuple):
    name: str
    graph: str
    group: str | None


def test_rows_are_stored_as_given_whatever_their_text_and_size(database_url):
    store = Store([database_url], Settings(), Clock())
    shared = {"version": 1, "changed_us": 2**60}
    sets = {
        "mixed": [Graph(f"{n}", text, text if n % 2 else None) for n, text in enumerate(TEXTS)],
        "alike": [Graph(f"{n}", "it's", None) for n in range(2001)],
        "large": [Graph(f"{n}", f"{n}" * 400_000, None) for n in range(5)],
        **{f"one{n}": [Graph("only", text, text)] for n, text in enumerate(TEXTS)},
    }
    with store.databases[0].connect() as connection:

        def stored(namespace):
            query = select(*workflows.c[Graph._fields]).where(workflows.c.namespace == namespace)
            return {Graph(*row) for row in connection.execute(query)}

        for name, rows in sets.items():
            insert_rows(connection, workflows, rows, namespace=name, **shared)
            insert_rows(connection, workflows, rows, strict=True, namespace=f"strict-{name}", **shared)
            assert stored(name) == stored(f"strict-{name}") == set(rows)

        others = [row._replace(graph="other") for row in sets["mixed"]]
        insert_rows(connection, workflows, others, namespace="mixed", **shared)
        with pytest.raises(IntegrityError):
            insert_rows(connection, workflows, others, strict=True, namespace="mixed", **shared)
        assert stored("mixed") == set(sets["mixed"])

        changes = [{"name": row.name, "group": row.graph} for row in sets["mixed"]]
        update_rows(connection, workflows, changes, namespace="mixed")
        assert stored("mixed") == {row._replace(group=row.graph) for row in sets["mixed"]}
        with pytest.raises(ValueError, match="without namespace"):
            update_rows(connection, workflows, changes)
    store.close()
