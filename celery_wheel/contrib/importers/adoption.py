"""What becomes of another scheduler's entry when it is imported, for the first time or again."""

from typing import Literal, NamedTuple

from celery_wheel.base.ids import digest_of
from celery_wheel.schedules.rules.definition import CODE_GROUP, DISABLED_NOTE, FOLLOWED_GROUP, Definition
from celery_wheel.schedules.rules.stored import Draft, StoredSchedule
from celery_wheel.schedules.rules.timetable import Progress

Verdict = Literal["created", "updated", "unchanged", "deleted", "skipped", "failed"]


class Past(NamedTuple):
    """What the other scheduler has made of an entry so far."""

    paused: bool = False
    last_run_us: int | None = None
    run_count: int = 0
    # For one that has never run: since when it has been waiting, or else whether it is due at once.
    since_us: int | None = None
    is_due: bool = False


class Arrival(NamedTuple):
    """Another scheduler's entry, checked and put in our terms."""

    name: str
    task: str | None
    past: Past
    # None if it cannot be carried over, and `note` then says why.
    draft: Draft | None = None
    note: str = ""
    # It will never run again, so it matters only if it is stored already.
    is_obsolete: bool = False


class Receipt(NamedTuple):
    """An entry as it was last imported."""

    digest: str
    paused: bool


class Adoption(NamedTuple):
    """What an import makes of one entry."""

    verdict: Verdict
    note: str
    # The very object that was given, if nothing changes.
    stored: StoredSchedule | None
    receipt: Receipt | None


def adopt(
    arrival: Arrival, stored: StoredSchedule | None, receipt: Receipt | None, now_us: int, overwrite: bool
) -> Adoption:
    """Decide an import. It takes only what has changed at the source, and never over a change made here."""
    if stored is None:
        return _create(arrival, None if overwrite else receipt, now_us)
    if problem := stored.corruption():
        return Adoption("failed", problem, stored, receipt)
    draft, past, note = arrival.draft, arrival.past, arrival.note
    digest, adopted = receipt.digest if receipt else "", stored
    if stored.group == CODE_GROUP:
        note = note if draft and draft.group == CODE_GROUP else "It is stored as an entry from code."
    elif draft and draft.group == CODE_GROUP:
        why = "It is in the app's code, but a schedule of that name was made at run time. Delete that one."
        return Adoption("failed", why, stored, receipt)
    elif draft and stored.group == FOLLOWED_GROUP:
        # It was followed until now, and becomes a schedule like any other.
        digest, adopted = _digest(draft.definition), stored.edit(draft, now_us)
        adopted = adopted._replace(note="") if adopted.note == DISABLED_NOTE else adopted
        overwrite = overwrite or stored.note == DISABLED_NOTE
    elif draft and (overwrite or _digest(stored.definition) in (digest, _digest(draft.definition))):
        digest, adopted = _digest(draft.definition), stored.edit(draft._replace(group=stored.group), now_us)
    elif receipt is None and arrival.task != stored.definition.task:
        why = f"A schedule of that name sends {stored.definition.task} here. Rename one, or use --overwrite."
        return Adoption("failed", why if draft else note, stored, receipt)
    else:
        note = "Its definition here differs, and was kept."

    if receipt is None and stored.progress.last_us is None:
        adopted = _with(adopted, progress_from(adopted, past, now_us), now_us)
    elif past.last_run_us is not None and min(past.last_run_us, now_us) > (adopted.progress.last_us or 0):
        fired = max(adopted.progress.fired, past.run_count)
        adopted = _with(adopted, adopted.progress._replace(fired=fired), now_us).follow(
            past.last_run_us, now_us
        )
    if overwrite or past.paused != bool(receipt and receipt.paused):
        adopted = adopted.pause("", now_us) if past.paused else adopted.resume(now_us)
    return Adoption(
        "unchanged" if adopted is stored else "updated", note, adopted, Receipt(digest, past.paused)
    )


def has_changed(arrival: Arrival, receipt: Receipt | None, is_in_code: bool) -> bool:
    """Whether an import would take anything from an entry, other than its last run."""
    if receipt is None:
        return not (arrival.past.paused or arrival.is_obsolete or is_in_code or arrival.draft is None)
    is_edited = (
        not is_in_code and arrival.draft is not None and _digest(arrival.draft.definition) != receipt.digest
    )
    return is_edited or arrival.past.paused != receipt.paused


def _create(arrival: Arrival, receipt: Receipt | None, now_us: int) -> Adoption:
    draft, past = arrival.draft, arrival.past
    if receipt and not (draft and draft.group == CODE_GROUP):
        return Adoption("skipped", "It was imported before, and has been deleted here.", None, receipt)
    if arrival.is_obsolete or draft is None:
        return Adoption("skipped" if arrival.is_obsolete else "failed", arrival.note, None, None)
    created = StoredSchedule.create(draft._replace(paused=past.paused or draft.paused), now_us)
    created = _with(created, progress_from(created, past, now_us), now_us)
    return Adoption("created", arrival.note, created, Receipt(_digest(draft.definition), past.paused))


def progress_from(stored: StoredSchedule, past: Past, now_us: int) -> Progress:
    """Work out how far a schedule has come, from what the other scheduler has done."""
    timetable, progress = stored.timetable, Progress(fired=past.run_count)
    if past.last_run_us is not None:
        return timetable.follow(progress, min(past.last_run_us, now_us))
    progress = timetable.begin(progress, min(past.since_us or now_us, now_us))
    return (
        progress._replace(due_us=min(progress.due_us, now_us))
        if past.is_due and progress.due_us
        else progress
    )


def _with(stored: StoredSchedule, progress: Progress, now_us: int) -> StoredSchedule:
    return stored if progress == stored.progress else stored._replace(progress=progress, changed_us=now_us)


def _digest(definition: Definition) -> str:
    return digest_of(repr((definition.task, definition.calendar, definition.policy, definition.call)))
