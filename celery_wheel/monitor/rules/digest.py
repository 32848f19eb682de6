"""The body of an alert, which sums up any number of incidents in a bounded size."""

import html
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from celery_wheel.base.instants import to_datetime
from celery_wheel.base.wording import show_count
from celery_wheel.runs.rules.incidents import Incident, IncidentKind

MOST_GROUPS = 20
_MOST_EXAMPLES = 3
_MOST_LINES = 8


class Example(BaseModel):
    """One incident of a group. A missed occurrence has no run, and a delay has no schedule."""

    run: str | None
    schedule: str | None
    due_at: str


class IncidentGroup(BaseModel):
    """The incidents that have the same kind, task and cause."""

    kind: IncidentKind
    task: str
    cause: str | None
    count: int = 0
    examples: list[Example] = []

    def in_words(self) -> str:
        names = sorted({one.schedule for one in self.examples if one.schedule})
        line = f"{self.kind.capitalize()}: {show_count(self.count, 'run')} of {self.task}"
        return (
            line + (f" ({self.cause})" if self.cause else "") + (f", in {', '.join(names)}" if names else "")
        )


class Digest(BaseModel):
    """The incidents of one message. `counts` has them all, also those for which `groups` has no room."""

    counts: dict[IncidentKind, int] = {}
    groups: list[IncidentGroup] = []

    def with_incidents(self, incidents: Iterable[Incident]) -> "Digest":
        """Return a copy that holds these incidents too."""
        digest = self.model_copy(deep=True)
        groups = {(one.kind, one.task, one.cause): one for one in digest.groups}
        for one in incidents:
            digest.counts[one.kind] = digest.counts.get(one.kind, 0) + one.number
            key = (one.kind, one.task, one.cause)
            if key not in groups and len(groups) < MOST_GROUPS:
                groups[key] = IncidentGroup(kind=one.kind, task=one.task, cause=one.cause)
            if group := groups.get(key):
                group.count += one.number
                if len(group.examples) < _MOST_EXAMPLES:
                    due_at = to_datetime(one.due_us).isoformat()
                    group.examples.append(Example(run=one.run, schedule=one.schedule, due_at=due_at))
        digest.groups = list(groups.values())
        return digest

    def to_body(self, id: str, at_us: int, app: str | None, namespace: str) -> dict[str, Any]:
        """Return the JSON that is posted. Its `text` is what a chat's webhook shows."""
        totals = ", ".join(f"{count:,} {kind}" for kind, count in self.counts.items())
        shown = self.groups[:_MOST_LINES]
        lines = [f"Runs of {app or namespace}: {totals}.", *(group.in_words() for group in shown)]
        if rest := sum(self.counts.values()) - sum(group.count for group in shown):
            lines.append(f"And {rest:,} more.")
        # A chat would read a name such as <!channel> as markup.
        text = html.escape("\n".join(lines), quote=False)
        about = {"id": id, "at": to_datetime(at_us).isoformat(), "app": app, "namespace": namespace}
        return {**about, "text": text, **self.model_dump()}
