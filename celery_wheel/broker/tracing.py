"""Carries traces across the time that a run spends in the store."""

import re
from collections.abc import Mapping
from typing import Any

_TRACE_ID = re.compile(r"\b[0-9a-f]{32}\b")


def trace_id_of(headers: Mapping[str, Any]) -> str | None:
    """Return the id of the trace that a message belongs to, by OpenTelemetry's header or else by Sentry's."""
    parent = headers.get("traceparent") or headers.get("sentry-trace")
    return found[0] if isinstance(parent, str) and (found := _TRACE_ID.search(parent)) else None
