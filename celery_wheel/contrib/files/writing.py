"""Writing a file that reads back exactly.

Values are written inline, in a form that the three formats nearly share. The libraries' writers would reorder a
task's keyword arguments or leave text unquoted that we refuse, and take far longer.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from celery_wheel.base.errors import InvalidError
from celery_wheel.contrib.files.document import NONE, Format
from celery_wheel.schedules.schedule import Schedule

Entries = Mapping[str, Mapping[str, Any]]

_BARE_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]")
_LONGEST_PLAIN_YAML_KEY = 1000
_quote = json.JSONEncoder(ensure_ascii=False).encode


def file_entry(schedule: Schedule) -> dict[str, Any]:
    """Return a schedule's keywords as a file holds them, without its name."""
    keywords = schedule.to_dict(markers=True)
    del keywords["name"]
    what = "workflow" if "workflow" in keywords else "task"
    return {what: keywords.pop(what), **keywords.pop("schedule"), **keywords}


def write_file(sections: Mapping[str, Entries], format: Format, group: str | None) -> str:
    """Write a file's text. With no `group` it says that it forms none, so that applying it regroups nothing."""
    if format == "json":
        return _json_file(sections, group)
    lines = [_pair("group", group or False, format)]
    for section, entries in sections.items():
        lines += ["", f"[{section}]" if format == "toml" else f"{section}:{'' if entries else ' {}'}"]
        for name, entry in entries.items():
            try:
                pairs = [line for key, value in entry.items() for line in _lines(key, value, format)]
            except ValueError as error:
                raise InvalidError(
                    f"{name!r} cannot be written as {format.upper()}: {error}. Use JSON."
                ) from None
            if format == "toml":
                lines += ["", f"[{section}.{_key(name)}]", *pairs]
            else:
                lines += [f"  {_key(name)}:", *(f"    {pair}" for pair in pairs)]
    return "\n".join(lines) + "\n"


def _json_file(sections: Mapping[str, Entries], group: str | None) -> str:
    parts = [f'"group": {json.dumps(group or False)}']
    for section, entries in sections.items():
        lines = ",".join(f"\n    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        parts.append(f'"{section}": {{{lines}\n  }}')
    return "{\n  " + ",\n  ".join(parts) + "\n}\n"


def _lines(key: str, value: Any, format: Format) -> list[str]:
    """Write one key of an entry. Each step of a workflow gets a line of its own."""
    if key != "steps":
        return [_pair(key, value, format)]
    steps = [_pair(name, step, format) for name, step in value.items()]
    return (
        [f"steps.{one}" for one in steps] if format == "toml" else ["steps:", *(f"  {one}" for one in steps)]
    )


def _pair(key: str, value: object, format: Format) -> str:
    written = _key(key)
    if format == "toml":
        return f"{written} = {_inline(value, format)}"
    return f"{'? ' if len(written) > _LONGEST_PLAIN_YAML_KEY else ''}{written}: {_inline(value, format)}"


def _inline(value: object, format: Format) -> str:
    match value:
        case str():
            return _text(value)
        case dict():
            return f"{{{', '.join(_pair(key, inner, format) for key, inner in value.items())}}}"
        case list():
            return f"[{', '.join(_inline(inner, format) for inner in value)}]"
        case None:
            return _inline(NONE, format) if format == "toml" else "null"
        case float() if format == "yaml":
            return re.sub("(?=inf|nan)", ".", repr(value))
    return repr(value).lower()


def _key(key: str) -> str:
    return key if _BARE_KEY.fullmatch(key) else _text(key)


def _text(text: str) -> str:
    return _UNPRINTABLE.sub(_escaped, _quote(text))


def _escaped(found: re.Match[str]) -> str:
    if "\ud800" <= found[0] <= "\udfff":
        raise ValueError("it holds half of a surrogate pair")
    return f"\\u{ord(found[0]):04x}"
