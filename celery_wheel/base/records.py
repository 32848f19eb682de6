"""The records that users see, as plain JSON values."""

import json
from datetime import datetime
from typing import Any


def public_fields(record: object) -> dict[str, Any]:
    """Return a record's fields by name, without those whose names begin with an underscore."""
    return {name: value for name, value in vars(record).items() if not name.startswith("_")}


def json_fields(record: object) -> dict[str, Any]:
    """Return `public_fields`, with each datetime as ISO 8601 text."""
    fields = public_fields(record).items()
    return {name: value.isoformat() if isinstance(value, datetime) else value for name, value in fields}


def load_for_browsers(text: str) -> Any:
    """Read JSON, with NaN and the infinities as text. A browser would refuse a whole answer that held one."""
    return json.loads(text, parse_constant=str)
