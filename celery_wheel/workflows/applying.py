"""Making the stored workflows agree with a set of drafts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sqlalchemy import Connection

from celery_wheel.base.errors import ConflictError
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.schedules.rules.definition import CODE_GROUP
from celery_wheel.workflows.rules.graphs import WorkflowDraft
from celery_wheel.workflows.sql import definitions as workflows
from celery_wheel.workflows.workflow import Workflow


@dataclass
class WorkflowChanges:
    """Call `apply` in a transaction on each database. `prune` is a group, whose other workflows are deleted."""

    context: Context
    drafts: Sequence[WorkflowDraft] = ()
    prune: str | None = None
    adopt: bool = False
    dry_run: bool = False
    names: dict[str, list[str]] = field(
        default_factory=lambda: {"created": [], "updated": [], "deleted": [], "unchanged": []}
    )
    stored: dict[str, Workflow] = field(default_factory=dict)

    @cached_property
    def _now_us(self) -> int:
        """The same in every database, since any of them may be asked when a workflow changed."""
        return self.context.clock.now_us()

    def apply(self, connection: Connection, database: Database) -> None:
        kept, now_us = {draft.name for draft in self.drafts}, self._now_us
        old = workflows.load(connection, database, None if self.prune else kept, lock=not self.dry_run)
        drafts = [self._placed(draft, old.get(draft.name)) for draft in self.drafts]
        new = {draft.name: workflows.revised(old.get(draft.name), draft, now_us) for draft in drafts}
        deleted = [name for name, one in old.items() if one.group == self.prune and name not in kept]
        if not self.dry_run:
            workflows.save(connection, database, drafts, now_us)
            for name in deleted:
                delete_workflow(connection, database, name)
        self.stored = {name: Workflow.from_row(one) for name, one in new.items()}
        self.names = {
            "created": [name for name in new if name not in old],
            "updated": [name for name, one in new.items() if old.get(name, one) != one],
            "deleted": deleted,
            "unchanged": [name for name, one in new.items() if old.get(name) == one],
        }

    def _placed(self, draft: WorkflowDraft, old: workflows.StoredWorkflow | None) -> WorkflowDraft:
        refuse_if_in_code(self.context, draft.name)
        if old is None or old.group in (None, CODE_GROUP, draft.group):
            return draft
        if draft.group is not None and not self.adopt:
            raise ConflictError(
                f"Workflow {draft.name!r} belongs to the group {old.group!r}, not {draft.group!r}. "
                "Choose another name, or move it here with the option adopt."
            )
        return draft._replace(group=draft.group or old.group)


def delete_workflow(connection: Connection, database: Database, name: str) -> None:
    if schedule := workflows.schedule_of(connection, database, name):
        raise ConflictError(f"Workflow {name!r} is started by the schedule {schedule!r}. Delete that first.")
    workflows.remove(connection, database, name)


def refuse_if_in_code(context: Context, name: str) -> None:
    if name in context.workflows:
        raise ConflictError(
            f"Workflow {name!r} is defined in code, so only a deploy can change or delete it."
        )
