"""Every feature, and how each interface is asked for it."""

import json
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from benchmarks.scheduling.filling import BUSY, delay_key, schedule_name
from benchmarks.scheduling.stocked import STEPS, WORKFLOW
from benchmarks.scheduling.workloads import TASK
from celery_wheel import cron
from celery_wheel.monitor.status import read_status

ROWS = 50
BATCH = 100


class Ways(NamedTuple):
    """None where an interface lacks the feature. A page only reads, since its buttons call REST."""

    api: Callable[[], object]
    command: str | None = None
    route: str | None = None
    body: dict | None = None
    page: str | None = None


def features(site, turn):
    """Each turn has things of its own to work on, so that no change finds its work done."""
    return {
        **_schedules(site, turn),
        **_delays(site, turn),
        **run_lists(site),
        **_runs(site),
        **_workflows(site, turn),
        **_tenants(site, turn),
        "limits: list": Ways(site.wheel.limits.list, "limits list", "GET /limits", page="/limits"),
        "status": Ways(lambda: read_status(site.wheel.context), "status", "GET /status", page=""),
    }


def _schedules(site, turn):
    api, name, new, line = site.wheel.schedules, schedule_name(100 + turn), f"new-{turn}", site.cron_line
    path, prefix = f"/schedules/{name}", name[:-2]
    end = datetime.now(timezone.utc)
    start = end - timedelta(days=10)
    entry = {"task": TASK, "cron": line, "args": site.args}
    # One is new and one has gone since the last turn.
    names = [f"synced-{number}" for number in range(turn, turn + BATCH)]
    entries = [{"name": one, **entry} for one in names]
    definitions = {one: {"task": TASK, "schedule": cron(line), "args": site.args} for one in names}
    return {
        "schedules: put": Ways(
            lambda: api.put(new, TASK, cron(line), args=site.args),
            f"schedules put {new} {TASK} --cron '{line}' --args '{json.dumps(site.args)}'",
            f"PUT /schedules/{new}",
            entry,
        ),
        "schedules: get": Ways(lambda: api.get(name), f"schedules show {name}", f"GET {path}", page=path),
        "schedules: history": Ways(
            lambda: api.history(BUSY),
            f"schedules show {BUSY}",
            f"GET /schedules/{BUSY}/history",
            page=f"/schedules/{BUSY}",
        ),
        "schedules: list": _list("schedules", api.list),
        "schedules: search": _list("schedules", api.list, page=f"/schedules?q={prefix}", prefix=prefix),
        "schedules: pause": Ways(lambda: api.pause(name), f"schedules pause {name}", f"POST {path}/pause"),
        "schedules: resume": Ways(
            lambda: api.resume(name), f"schedules resume {name}", f"POST {path}/resume"
        ),
        "schedules: trigger": Ways(
            lambda: api.trigger(name), f"schedules trigger {name}", f"POST {path}/trigger"
        ),
        "schedules: backfill 10": Ways(
            lambda: api.backfill(name, start, end),
            f"schedules backfill {name} --start 10d",
            f"POST {path}/backfill",
            {"start": start.isoformat(), "end": end.isoformat()},
        ),
        "schedules: delete": Ways(lambda: api.delete(name), f"schedules delete {name}", f"DELETE {path}"),
        f"schedules: sync {BATCH}": Ways(
            lambda: api.sync("synced", definitions),
            f"schedules sync synced {_file(site, schedules=entries)}",
            "PUT /groups/synced",
            {"schedules": entries},
        ),
    }


def _delays(site, turn):
    wheel, signature, key = site.wheel, site.app.signature(TASK, site.args), delay_key(100 + turn)
    item = {"task": TASK, "args": site.args, "after": "1d"}
    return {
        "delay": Ways(lambda: wheel.delay(signature, after="1d"), route="POST /runs", body=item),
        f"delay {BATCH}": Ways(
            lambda: wheel.delay_many([signature] * BATCH, after="1d"),
            route="POST /runs/batch",
            body={"items": [item] * BATCH},
        ),
        "countdown": Ways(lambda: signature.apply_async(countdown=3600)),
        "cancel": Ways(
            lambda: wheel.cancel(key=key), f"runs cancel --key {key}", "POST /runs/cancel", {"key": key}
        ),
    }


def run_lists(site):
    list_, key = site.wheel.runs.list, delay_key(7)
    noon = datetime.now(timezone.utc) - timedelta(hours=10)
    return {
        "runs: list": _list("runs", list_),
        "runs: by state": _list("runs", list_, state="failed"),
        "runs: by schedule": _list("runs", list_, schedule=BUSY),
        "runs: by both, none found": _list("runs", list_, schedule=BUSY, state="failed"),
        "runs: by key": _list("runs", list_, page=f"/runs?q={key}", key=key),
        "runs: by time": _list("runs", list_, since=noon - timedelta(hours=2), until=noon)._replace(
            page=None
        ),
    }


def _runs(site):
    api = site.wheel.runs
    id = api.list(state="failed", oldest_first=True, limit=1)[0].id
    return {
        "runs: get": Ways(lambda: api.get(id), f"runs show {id}", f"GET /runs/{id}", page=f"/runs/{id}"),
        "runs: attempts": Ways(lambda: api.attempts(id), route=f"GET /runs/{id}/attempts"),
        "runs: replay": Ways(lambda: api.replay(id), f"runs replay {id}", f"POST /runs/{id}/replay"),
    }


def _workflows(site, turn):
    api, new, input = site.wheel.workflows, f"new-{turn}", {"text": site.args[0]}
    id = api.start(WORKFLOW, input).id
    path = f"/workflow-runs/{id}"
    api.put("approval", {"approval": {"wait_for": "approved"}})
    waiting = api.start("approval", key=new).id
    return {
        "workflows: put": Ways(
            lambda: api.put(new, STEPS),
            f"apply {_file(site, workflows={new: {'steps': STEPS}})}",
            f"PUT /workflows/{new}",
            {"steps": STEPS},
        ),
        "workflows: start": Ways(
            lambda: api.start(WORKFLOW, input),
            f"workflows start {WORKFLOW} --kwargs '{json.dumps(input)}'",
            f"POST /workflows/{WORKFLOW}/start",
            {"kwargs": input},
        ),
        "workflows: list runs": Ways(
            lambda: api.list_runs(limit=ROWS),
            f"workflows runs --limit={ROWS}",
            f"GET /workflow-runs?limit={ROWS}",
            page="/workflows",
        ),
        "workflows: get a run": Ways(
            lambda: api.get_run(id), f"workflows status {id}", f"GET {path}", page=path
        ),
        "workflows: find": Ways(
            lambda: api.find("approval", new),
            f"workflows find approval {new}",
            f"GET /workflows/approval/find?key={new}",
        ),
        "workflows: signal": Ways(
            lambda: api.signal(waiting, "approved"),
            f"workflows signal {waiting} approved",
            f"POST /workflow-runs/{waiting}/signal",
            {"event": "approved"},
        ),
        "workflows: cancel": Ways(lambda: api.cancel(id), f"workflows cancel {id}", f"POST {path}/cancel"),
    }


def _tenants(site, turn):
    wheel, group = site.wheel, f"tenant-{turn}"
    wheel.delay_many([site.app.signature(TASK, site.args)] * BATCH, after="1d", group=group)
    named, listing = {"group": group}, wheel.runs.list
    return {
        "runs: by group": _list("runs", listing, page=f"/runs?q={group}", group=group),
        "runs: by task": _list("runs", listing, page=f"/runs?q={TASK}", task=TASK),
        "runs: count a group's": Ways(
            lambda: wheel.runs.count(group=group),
            f"runs count --group {group}",
            f"GET /runs/count?group={group}",
        ),
        "holds: add": Ways(
            lambda: wheel.hold(group=group), f"holds add --group {group}", "POST /holds", named
        ),
        "holds: list": Ways(wheel.holds, "holds list", "GET /holds", page="/holds"),
        "holds: release": Ways(
            lambda: wheel.release(group=group), f"holds release --group {group}", "POST /holds/release", named
        ),
        f"groups: delete {BATCH} runs": Ways(
            lambda: wheel.groups.delete(group), f"groups delete {group} --yes", f"DELETE /groups/{group}"
        ),
    }


def _list(noun, list_, page=None, **filters):
    """A filter has the same name in every interface."""
    filters["limit"] = ROWS
    pairs = [
        f"{name}={value:%FT%TZ}" if isinstance(value, datetime) else f"{name}={value}"
        for name, value in filters.items()
    ]
    path = f"/{noun}?{'&'.join(pairs)}"
    return Ways(
        lambda: list_(**filters), f"{noun} list --{' --'.join(pairs)}", f"GET {path}", page=page or path
    )


def _file(site, **sections):
    path = site.project.folder / f"{'-'.join(sections)}.json"
    path.write_text(json.dumps(sections))
    return path
