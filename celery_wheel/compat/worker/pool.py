"""What goes on between Celery handing a task to its pool and a process accepting it."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from celery import Task, current_app
from celery.app.trace import trace_task
from celery.concurrency import solo
from celery.concurrency.asynpool import AsynPool
from kombu.serialization import loads, prepare_accept_content


def is_solo(pool: Any) -> bool:
    """Whether tasks run on the consumer's own thread."""
    return isinstance(pool, solo.TaskPool)


def may_yet_start(request: Any, pool: Any) -> bool:
    """Whether a task that has not begun is in the pool's own queue, or in the pipe of one of its processes."""
    if request._apply_result is None:
        return False
    if (processes := _async_pool(pool)) is None:
        return True
    job = request._apply_result()
    if job is None or job._job not in processes._cache:
        return False
    return job in processes.outbound_buffer or bool(job._write_to and job._write_to._is_alive())


def keep_written_jobs(pool: Any) -> None:
    """Make a started prefork pool go on listening for the tasks that its processes have been sent.

    At a shutdown, and when it loses the broker, Celery 5.7 discards every job that has not been accepted. One that
    is in a pipe still runs, but its start and end go unheard, so that it is delivered again and runs twice. On
    losing the broker, Celery 5.5 forgets the running ones too.

    If a process dies while billiard is clearing up after another, its pipe is closed unread. Its job then seems
    not to have been accepted, and is started again although it has begun or even ended.
    """
    if (processes := _async_pool(pool)) is not None and not isinstance(pool.flush, partial):
        pool.flush = partial(_flush, pool.flush, processes)
        processes.on_partial_read = partial(_read_first, processes.on_partial_read, processes)


def _read_first(on_partial_read: Callable[[Any, Any], None], processes: Any, job: Any, process: Any) -> None:
    if not job.accepted():
        processes.process_flush_queues(process)
    on_partial_read(job, process)


def _flush(flush: Callable[[], None], processes: Any) -> None:
    written = [job for job in tuple(processes._cache.values()) if job._write_to]
    for job in written:
        job.discard = lambda: None
    try:
        flush()
    finally:
        for job in written:
            del job.discard
            if not job.ready() and job._write_to._is_alive():
                processes._cache[job._job] = job
                processes._busy_workers.add(job._write_to.inqW_fd)


def _async_pool(pool: Any) -> Any:
    processes = getattr(pool, "_pool", None)
    return processes if isinstance(processes, AsynPool) else None


def choose_tracer(pool: Any, choose: Callable[[dict[str, Any]], Callable[..., Any] | None]) -> None:
    """Let `choose` look at each task's request, and name a function to run in place of Celery's tracer."""
    apply_async = pool.apply_async

    def apply_chosen(target: Any, args: Any = (), **options: Any) -> Any:
        chosen = choose(args[2]) if args and len(args) > 2 and isinstance(args[2], dict) else None
        return apply_async(chosen or target, args=args, **options)

    pool.apply_async = apply_chosen


def trace_with_value(
    convert: Callable[[str, Any], Any],
    name: str,
    id: str,
    request: dict[str, Any],
    body: Any,
    content_type: str | None,
    encoding: str | None,
) -> tuple[int, Any, float | None]:
    """Run a task as Celery's `trace_task_ret` does, which brings back only the `repr` of its value.

    This brings back what `convert` makes of the `repr` and the value.
    """
    app = current_app._get_current_object()
    if content_type:
        body = loads(body, content_type, encoding, accept=prepare_accept_content(app.conf.accept_content))
    args, kwargs, links = body
    request.update(links or {}, args=args, kwargs=kwargs, is_eager=False)
    value, failure, runtime_s, shown = trace_task(app.tasks[name], id, args, kwargs, request, app=app)
    return (1, value, runtime_s) if failure else (0, convert(shown, value), runtime_s)


@cache
def before_replacing(check: Callable[[Any], None]) -> None:
    """Call `check` with any task in this process that is about to replace itself."""
    replace = Task.replace

    @wraps(replace)
    def checked(task: Any, *args: Any, **options: Any) -> Any:
        check(task)
        return replace(task, *args, **options)

    Task.replace = checked
