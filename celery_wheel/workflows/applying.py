"""Makes the stored workflows agree with a set of drafts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sqlalchemy import Connection

from celery_wheel.base.errors import ConflictError
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.schedules.rules.definition import CODE_GROUP
from celery_wheel.schedules.syncing import Sync, defined_in_code
from celery_wheel.workflows.rules.graphs import WorkflowDraft
from celery_wheel.workflows.rules.nesting import check_children_exist, check_nesting, children_of
from celery_wheel.workflows.sql import definitions
from celery_wheel.workflows.sql.definitions import StoredWorkflow
from celery_wheel.workflows.workflow import Workflow


class WorkflowSync(Sync[WorkflowDraft, StoredWorkflow]):
    """One database's share of a change to workflows."""

    noun = "Workflow"

    def delete_named(self, name: str) -> None:
        """Delete one workflow, unless the code defines it, or a schedule or a step starts it."""
        for stored in self._load([name], lock=True):
            self._refuse_if_read_only(stored)
            self.check_together((), [name], ())
            self.delete([stored])

    def check_together(
        self, drafts: Sequence[WorkflowDraft], deleted: Collection[str], in_code: Collection[str]
    ) -> None:
        """Refuse a change after which a step's workflow would be missing, contain itself or be too deep."""
        if not deleted and not any(children_of(draft.graph) for draft in drafts):
            return
        new = {draft.name: draft.graph for draft in drafts}
        graphs = definitions.graphs(self.connection, self.database) | new
        graphs = {name: graph for name, graph in graphs.items() if name not in deleted}
        for name, graph in graphs.items():
            for child in sorted(children_of(graph).keys() & deleted):
                raise ConflictError(
                    f"Workflow {child!r} is a step of the workflow {name!r}. Change that first."
                )
        for name, graph in new.items():
            check_children_exist(name, graph, {*graphs, *in_code})
        if new:
            check_nesting(graphs, new)

    def _load(self, names: Sequence[str], lock: bool) -> list[StoredWorkflow]:
        return list(definitions.load(self.connection, self.database, names, lock).values())

    def _names_in(self, group: str) -> list[str]:
        return definitions.names_in(self.connection, self.database, group)

    def _refuse_if_read_only(self, stored: StoredWorkflow) -> None:
        if stored.group == CODE_GROUP:
            raise defined_in_code(self.noun, stored.name)

    def _create(self, draft: WorkflowDraft) -> StoredWorkflow:
        return definitions.revised(None, draft, self.now_us)

    def _edit(self, stored: StoredWorkflow, draft: WorkflowDraft) -> StoredWorkflow:
        return definitions.revised(stored, draft, self.now_us)

    def _save(
        self, edits: Sequence[tuple[StoredWorkflow, StoredWorkflow]], created: Sequence[StoredWorkflow]
    ) -> None:
        changed = (*(new for _, new in edits), *created)
        drafts = [WorkflowDraft(one.name, one.graph, one.group) for one in changed]
        definitions.save(self.connection, self.database, drafts, self.now_us)

    def _remove(self, names: Sequence[str]) -> None:
        for name in names:
            for schedule in definitions.starters(self.connection, self.database, name):
                raise ConflictError(
                    f"Workflow {name!r} is started by the schedule {schedule!r}. Delete that first."
                )
            definitions.remove(self.connection, self.database, name)


@dataclass
class WorkflowChanges:
    """A change to workflows, of which every database has a copy. Call `apply` in a transaction on each.

    `prune` is a group, whose other workflows are deleted. Afterwards `names` and `stored` say what was done.
    """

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
        """The time of the change, which is the same in every database."""
        return self.context.clock.now_us()

    def apply(self, connection: Connection, database: Database) -> None:
        for draft in self.drafts:
            refuse_if_in_this_code(self.context, draft.name)
        sync = WorkflowSync(connection, database, self.dry_run, self.adopt)
        sync.now_us = self._now_us
        sync.put(self.drafts)
        if self.prune is not None:
            sync.prune(self.prune, {draft.name for draft in self.drafts})
        sync.check_together(self.drafts, [one.name for one in sync.deleted], self.context.workflows)
        updated = [new for _, new in sync.updated]
        kinds = {
            "created": sync.created,
            "updated": updated,
            "deleted": sync.deleted,
            "unchanged": sync.unchanged,
        }
        self.names = {kind: [one.name for one in some] for kind, some in kinds.items()}
        self.stored = {one.name: Workflow.from_row(one) for one in (*sync.created, *updated, *sync.unchanged)}


def refuse_if_in_this_code(context: Context, name: str) -> None:
    """Refuse a change to a workflow that this process defines in code, even if that is not stored yet."""
    if name in context.workflows:
        raise defined_in_code(WorkflowSync.noun, name)
