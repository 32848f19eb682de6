"""The deliberate differences from plain Celery. Each is named by its row in docs/differences.md.

A difference takes what both sides saw of one task, and removes the part that is allowed to differ.
"""

import json
from collections import Counter

# Stands among what was seen of each task if the worker has logged that it gave messages back.
GAVE_BACK = {"event": "the worker gave runs back"}
DIFFERENCES = {}


def difference(title):
    return lambda function: DIFFERENCES.setdefault(title, function)


def _is(entry, *names):
    return entry.get("type", entry.get("name")) in names


@difference("A tracked task has more headers")
def _own_headers(id, plain, ours):
    for entry in ours:
        if "headers" in entry:
            entry["headers"] = {k: v for k, v in entry["headers"].items() if not k.startswith("wheel_")}


@difference("A stored countdown is received when it is due")
def _received_late(id, plain, ours):
    """So one that is revoked or expires while it waits is never received."""
    if any(_is(entry, "task_revoked") for entry in plain) and not any(e["event"] == "start" for e in plain):
        for side in (plain, ours):
            side[:] = [entry for entry in side if not _is(entry, "task_received", "task-received")]


def _allow_nothing(*titles):
    """Name differences that no scenario meets."""
    for title in titles:
        difference(title)(lambda id, plain, ours: None)


_allow_nothing("A copy of a message is dropped", "A killed worker's tasks restart when it is declared dead")


@difference("A worker without its database gives runs back")
def _given_back(id, plain, ours):
    """A stall of two seconds during a claim is enough. Their messages are then received again."""
    if GAVE_BACK in ours:
        ours.remove(GAVE_BACK)
        _remove_extra_receipts(plain, ours)


@difference("Short tasks are fetched further ahead")
def _fetched_ahead(id, plain, ours):
    """RabbitMQ marks a message that went back before its first start, and the worker then receives it again."""
    theirs, mine = (next((e for e in side if e["event"] == "start"), {}) for side in (plain, ours))
    if mine.get("redelivered") and not theirs.get("redelivered") and _remove_extra_receipts(plain, ours):
        mine["redelivered"] = False
        # Only a run's event is kept back until its start.
        _remove_extra_receipts(plain, ours, "task-received")


def _remove_extra_receipts(plain, ours, name="task_received"):
    receipts = [entry for entry in ours if _is(entry, name)]
    extras = receipts[sum(_is(entry, name) for entry in plain) :]
    for extra in extras:
        ours.remove(extra)
    return extras


_allow_nothing(
    "A purge leaves what is stored",
    "Two identical countdowns run once",
    "`inspect` lists the 1,000 soonest stored countdowns",
)


def mismatches(plain, ours):
    """For each task whose sides differ in any other way: what only plain Celery did, and what only we did."""
    found = {}
    for id in sorted({*plain, *ours}):
        for allow in DIFFERENCES.values():
            allow(id, plain[id], ours[id])
        # Signals and events come from several processes, so their order is not compared.
        theirs, mine = (Counter(json.dumps(e, sort_keys=True) for e in side[id]) for side in (plain, ours))
        if theirs != mine:
            found[id] = [
                *_lines("-", theirs - mine, mine - theirs),
                *_lines("+", mine - theirs, theirs - mine),
            ]
    return found


def _lines(sign, entries, others):
    """Where the other side has a start too, only the fields in which they differ are shown."""
    other_start = next((e for e in map(json.loads, others) if e["event"] == "start"), {})
    for entry in map(json.loads, entries.elements()):
        if entry["event"] == "start" and other_start:
            entry = {"event": "start"} | {k: v for k, v in entry.items() if other_start.get(k) != v}
        yield f"{sign} {json.dumps(entry)[:300]}"


def assert_alike(plain, ours):
    __tracebackhide__ = True
    broken = {id: e["error"] for id, entries in plain.items() for e in entries if e["event"] == "broken"}
    assert broken == {}, "These scenarios do not work on plain Celery."
    found = mismatches(plain, ours)
    report = "\n".join(f"{id}\n  " + "\n  ".join(lines) for id, lines in found.items())
    assert not found, f"- is plain Celery's alone, and + ours alone:\n{report}"
