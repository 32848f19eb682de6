"""Carries traces across the time that a run spends in the store.

A message that is built later, as a step's is, must join the trace in which it was asked for, and must not join
whichever trace the building thread was last in. Sentry and OpenTelemetry are used only if the app has loaded their
integrations with Celery, so without them all this costs two look-ups.
"""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from celery_wheel.compat import sentry

_TRACE_ID = re.compile(r"\b[0-9a-f]{32}\b")
# Each run of a workflow has a copy of the headers, and a caller's baggage can be of any length.
_LONGEST_HEADER = 2000
_NOTHING = nullcontext()


class Trace(NamedTuple):
    """The headers by which each tracer finds a trace again."""

    sentry: Mapping[str, str] = {}
    opentelemetry: Mapping[str, str] = {}
    # For an occurrence that starts a workflow, the configuration of its monitor in Sentry Crons.
    monitor: Mapping[str, Any] | None = None

    @classmethod
    def from_text(cls, text: str | None) -> "Trace":
        """Read the stored form. A damaged trace counts as none, since it must not stop its run."""
        try:
            return cls(**json.loads(text)) if text else cls()
        except (TypeError, ValueError):
            return cls()

    def to_text(self) -> str | None:
        given = {name: value for name, value in self._asdict().items() if value}
        return json.dumps(given) if given else None

    def headers(self) -> dict[str, Any]:
        """Return a message's headers, for a process that builds it with no tracer. A tracer writes over them."""
        headers: dict[str, Any] = {**self.sentry, **self.opentelemetry}
        # Sentry reads its own from one level down.
        return headers | {"headers": dict(self.sentry)} if self.sentry else headers


def trace_id_of(headers: Mapping[str, Any]) -> str | None:
    """Return the id of the trace that a message belongs to, by OpenTelemetry's header or else by Sentry's."""
    parent = headers.get("traceparent") or headers.get("sentry-trace")
    return found[0] if isinstance(parent, str) and (found := _TRACE_ID.search(parent)) else None


def is_on() -> bool:
    return _has_opentelemetry() or sentry.integration() is not None


def capture(name: str) -> str | None:
    """Return the stored form of the current trace, or None with no tracer.

    Outside any trace, a span of this name begins one.
    """
    of_sentry, of_opentelemetry = dict[str, Any](), dict[str, Any]()
    if (integration := sentry.integration()) and integration.propagate_traces:
        import sentry_sdk

        of_sentry = {"sentry-trace": sentry_sdk.get_traceparent(), "baggage": sentry_sdk.get_baggage()}
    if _has_opentelemetry():
        from opentelemetry import propagate, trace

        is_in_one = trace.get_current_span().get_span_context().is_valid
        with _NOTHING if is_in_one else trace.get_tracer("celery_wheel").start_as_current_span(name):
            propagate.inject(of_opentelemetry)
    return Trace(_storable(of_sentry), _storable(of_opentelemetry)).to_text()


def inside(stored: str | None) -> AbstractContextManager[object]:
    """Make a stored trace the current one for a block, or with None a new one. Nothing of it outlasts the block."""
    return _inside(Trace.from_text(stored)) if is_on() else _NOTHING


@contextmanager
def _inside(trace: Trace) -> Iterator[None]:
    with ExitStack() as stack:
        if sentry.integration():
            import sentry_sdk

            scope = stack.enter_context(sentry_sdk.isolation_scope())
            sentry_sdk.get_current_scope().clear()
            scope.set_new_propagation_context()
            if trace.sentry:
                sentry_sdk.continue_trace(dict(trace.sentry))
        if _has_opentelemetry():
            from opentelemetry import context, propagate

            token = context.attach(propagate.extract(trace.opentelemetry, context.Context()))
            stack.callback(context.detach, token)
        yield


def _has_opentelemetry() -> bool:
    return "opentelemetry.instrumentation.celery" in sys.modules


def _storable(headers: Mapping[str, str | None]) -> dict[str, str]:
    return {name: text for name, text in headers.items() if text and len(text) <= _LONGEST_HEADER}
