"""What users do with tasks, after Celery's task, canvas and worker guides.

A scenario sends tasks and waits for their end. It asserts nothing, since whatever the worker then did is compared
with what plain Celery's worker did. `needs` names what a set-up must offer for it to be played.
"""

from datetime import datetime, timedelta, timezone

from celery import chain, chord, current_app, group

SCENARIOS = {}
# Long enough to be looked up and revoked on a machine that stalls.
_LONG_S = 15


def scenario(*needs):
    def register(function):
        SCENARIOS[function.__name__] = set(needs)
        return function

    return register


def _sends(name, task, *args, needs=(), until="task_postrun", count=1, **options):
    """Define a scenario that sends one task."""

    def play(case):
        case.send(task, *args, **options)
        case.wait(until, count)

    play.__name__ = name
    globals()[name] = scenario(*needs)(play)


_sends("success", "echo", 1, "two")
_sends("success_acknowledged_late", "echo_late")
_sends("failure", "fail")
_sends("failure_acknowledged_late", "fail_late")
_sends("expected_failure", "fail_expectedly")
_sends("failure_that_is_not_acknowledged", "fail_unacknowledged")
_sends("ignored_result", "echo_ignored")
_sends("result_ignored_by_the_caller", "echo", ignore_result=True)
_sends("stored_error_of_an_ignored_result", "fail_ignored")
_sends("tracked_start", "echo_started")
_sends("task_without_events", "echo_silent")
_sends("pickle_and_compression", "echo_pickled", b"bytes")
_sends("unserializable_result", "unserializable", needs=["json results"])
_sends("pydantic_argument", "move", {"x": 1})
_sends("custom_state_and_ignore", "ignore")
_sends("own_request_class", "fail_with_own_request", until="Request.on_failure")
_sends("shadow_name", "echo", shadow="other", needs=["protocol 2"])
_sends("hidden_arguments", "echo", "secret", argsrepr="('***',)", needs=["protocol 2"])
_sends("custom_headers", "echo", headers={"tenant": "é 7", "nested": {"a": [1]}})
_sends("priority", "echo", priority=6)
_sends("other_queue", "echo", queue="other")
_sends("expiry_far_off", "echo", expires=3600)
_sends("unknown_task", "nobody.has.this", until="task_unknown")
_sends("retry_at_once", "retry", 0, 2, count=3)
_sends("retry_much_later", "retry", 6, 1, count=2)
_sends("retry_acknowledged_late", "retry_late", 1, 1, count=2)
_sends("retries_used_up", "retry", 0, 9, count=4)
_sends("retry_without_raising", "retry_without_raising", count=2)
_sends("autoretry_with_backoff", "fail_autoretried", count=3)
_sends("reject", "reject_late", False)
_sends("reject_and_requeue", "reject_late", True, count=2)
_sends("requeue_after_an_early_acknowledgement", "reject", True)
_sends("replacement", "replace", count=2)
_sends("soft_time_limit", "tidy_up_in_time", soft_time_limit=2, needs=["prefork"])
_sends("crash", "crash_once", until="task_failure", needs=["prefork"])
_sends("crash_acknowledged_late", "crash_once_late", until="task_failure", needs=["prefork"])
_sends("crash_and_requeue", "crash_once_requeued", needs=["prefork"])
_sends("crash_and_retry", "crash_once_retried", needs=["prefork", "celery 5.7"])
_sends(
    "expiry_before_the_countdown", "echo", countdown=11, expires=10, until="task_revoked", needs=["countdown"]
)


@scenario("prefork")
def hard_time_limit(case):
    case.send("hold", time_limit=2)
    case.wait_for_result()


@scenario("countdown")
def eta_in_another_zone(case):
    eta = datetime.now(timezone(timedelta(hours=5, minutes=30))) + timedelta(seconds=7)
    case.signature("echo").apply_async(eta=eta)
    case.wait()
    case.note(is_early=datetime.now(timezone.utc) < eta)


@scenario()
def send_task_by_name(case):
    current_app.send_task("echo", kwargs={"by": "name"}, task_id=case.id, **case.countdown)
    case.wait()


@scenario()
def rate_limit(case):
    for part in (".1", ".2", ".3"):
        case.send("echo_limited", part=part)
    for part in (".1", ".2", ".3"):
        case.wait(part=part)


@scenario()
def one_id_for_two_tasks(case):
    when = {"eta": datetime.now(timezone.utc) + timedelta(seconds=7)} if case.countdown else {}
    for task in ("echo", "echo_late"):
        case.signature(task).apply_async(**when)
    case.wait(count=2)


@scenario()
def one_id_used_again(case):
    case.send("echo")
    case.wait()
    case.send("echo")
    case.wait(count=2)


@scenario()
def retry_with_other_arguments_and_queue(case):
    case.signature("retry", 0, 1, kwargs={"args": [0, 0], "queue": "other"}).apply_async(**case.countdown)
    case.wait(count=2)


@scenario()
def child_that_inherits_headers(case):
    case.send("send_child", headers={"tenant": 7})
    case.wait(part=".child")
    case.wait()


@scenario()
def callback(case):
    case.send("echo", 1, link=case.signature("echo", part=".callback"))
    case.wait(part=".callback")


@scenario()
def error_callback(case):
    case.send("fail", link_error=case.signature("echo", part=".errback", immutable=True))
    case.wait(part=".errback")


@scenario()
def chain_with_a_countdown_in_the_middle(case):
    middle = case.signature("echo", 2, part=".2", **case.countdown)
    chain(case.signature("echo", 1, part=".1"), middle, case.signature("echo", 3, part=".3")).delay()
    case.wait(part=".3")


@scenario()
def group_of_tasks(case):
    group(case.signature("echo", n, part=f".{n}") for n in range(2)).apply_async(**case.countdown)
    case.wait(part=".0")
    case.wait(part=".1")


def _chord(case, second, **options):
    header = [
        case.signature("echo", 0, part=".0"),
        case.signature(second, part=".1", **case.countdown | options),
    ]
    chord(header, case.signature("echo", part=".body")).delay()


@scenario()
def chord_of_tasks(case):
    _chord(case, "echo")
    case.wait(part=".body")


@scenario()
def chord_with_a_failed_member(case):
    _chord(case, "fail")
    case.wait_for_result(".body")


# Older Celery does not show a countdown in `query_task`, by which these know that it is held.
@scenario("countdown", "celery 5.7")
def chord_with_a_revoked_member(case):
    _chord(case, "echo", countdown=_LONG_S)
    case.wait_until_held(".1")
    current_app.control.revoke(f"{case.id}.1")
    case.wait_for_result(".body")


@scenario("protocol 2")
def stamps(case):
    signature = case.signature("echo")
    signature.stamp(batch="nightly")
    signature.apply_async(**case.countdown)
    case.wait()


@scenario("countdown", "celery 5.7")
def revoked_while_it_waits(case):
    result = case.send("echo", "waiting", countdown=_LONG_S)
    state, shown = case.wait_until_held()
    scheduled = current_app.control.inspect(limit=1, timeout=30).scheduled()
    (listed,) = (one for some in scheduled.values() for one in some if one["request"]["id"] == case.id)
    case.note(
        state=state, name=shown["name"], args=shown["args"], fields=sorted(listed), request=sorted(shown)
    )
    result.revoke()
    case.wait("task_revoked")


@scenario("countdown", "protocol 2", "celery 5.7")
def revoked_by_a_stamp(case):
    signature = case.signature("echo")
    signature.stamp(**{case.id.replace(".", "_"): "withdrawn"})
    signature.apply_async(countdown=_LONG_S)
    case.wait_until_held()
    current_app.control.revoke_by_stamped_headers({case.id.replace(".", "_"): "withdrawn"})
    case.wait("task_revoked")


@scenario("commands while busy")
def revoked_while_it_runs(case):
    """Without `terminate`, a revocation leaves a running task alone."""
    result = case.send("hold")
    case.wait("holding")
    current_app.control.revoke(result.id, reply=True, limit=1, timeout=30)
    case.release()
    case.wait()


@scenario("prefork")
def terminated(case):
    result = case.send("hold")
    case.wait("holding")
    case.until(lambda: case.wait_until_held()[0] == "active")
    result.revoke(terminate=True, signal="SIGKILL")
    case.wait("task_revoked")


@scenario()
def celery_once(case):
    from celery_once import AlreadyQueued

    task = current_app.tasks["only_once"]
    task.apply_async([case.id], task_id=case.id, **case.countdown)
    if case.countdown:
        try:
            task.apply_async([case.id], task_id=f"{case.id}.refused")
        except AlreadyQueued:
            case.note(is_refused=True)
    case.wait()
    task.apply_async([case.id], task_id=f"{case.id}.again")
    case.wait(part=".again")


@scenario()
def celery_batches(case):
    case.send("batched", 1)
    case.wait_for_result()
