"""An MkDocs hook that replaces each `<!-- generated: NAME -->` in a page with Markdown made from the code."""

import inspect
import re
from functools import cached_property

from celery import Celery
from pydantic import BaseModel
from typing_extensions import is_typeddict

import celery_wheel
from celery_wheel.base.durations import duration_us, format_duration
from celery_wheel.schedules.rules.policy import Policy
from celery_wheel.settings import Settings


def on_page_markdown(markdown, **_):
    return re.sub(r"<!-- generated: (\w+) -->", lambda match: "\n".join(SECTIONS[match[1]]()), markdown)


def settings():
    """Make the table of the `wheel_*` settings."""
    return _fields(Settings, "Setting", prefix="wheel_")


def policies():
    """Make the table of a schedule's policy keywords."""
    return _fields(Policy, "Keyword")


def parts():
    """Make a section for each part of `Wheel`, such as `wheel.schedules`."""
    # Some parts refuse to exist without a store. None opens it until it is used.
    app = Celery(set_as_current=False, changes={"wheel_url": "sqlite:///never-opened.sqlite3"})
    wheel = celery_wheel.Wheel(app)
    for name, member in vars(celery_wheel.Wheel).items():
        if isinstance(member, cached_property) and not name.startswith("_") and name != "aio":
            yield f"## `wheel.{name}`\n"
            yield _document(type(getattr(wheel, name)), show_root_heading=False, show_root_toc_entry=False)


def functions():
    """Make a section for each public function."""
    return [_document(public) for public in _public() if inspect.isfunction(public)]


def records():
    """Make a section for each public class that is no error, no set of keywords and not documented by hand."""
    by_hand = (celery_wheel.Wheel, celery_wheel.WheelScheduler)
    classes = (public for public in _public() if inspect.isclass(public) and public not in by_hand)
    return [_document(cls) for cls in classes if not is_typeddict(cls) and not issubclass(cls, Exception)]


def keywords():
    """Make a section for each public `TypedDict`."""
    return [_document(public, inherited_members=True) for public in _public() if is_typeddict(public)]


def exceptions():
    """Make a section for each public exception."""
    classes = filter(inspect.isclass, _public())
    return [_document(cls, show_bases=True) for cls in classes if issubclass(cls, Exception)]


SECTIONS = {
    make.__name__: make for make in (settings, policies, parts, functions, records, keywords, exceptions)
}


def _public():
    return [getattr(celery_wheel, name) for name in celery_wheel.__all__]


def _document(thing, **options):
    lines = "".join(f"      {name}: {value}\n" for name, value in options.items())
    return f"::: {thing.__module__}.{thing.__qualname__}\n" + (f"    options:\n{lines}" if lines else "")


def _fields(model, title, prefix=""):
    yield f"| {title} | Default | Meaning |\n|---|---|---|"
    for name, field in model.model_fields.items():
        if not field.description:
            raise ValueError(f"{model.__name__}.{name} needs a description, which the manual shows.")
        yield f"| `{prefix}{name}` | {_default(field)} | {field.description} |"


def _default(field):
    default = field.get_default(call_default_factory=True)
    if default is None or default == ():
        return "unset"
    if isinstance(default, BaseModel):
        return "`{}`"
    # A duration's type carries this word in its JSON Schema, however deeply it is wrapped.
    if "'duration'" in repr((field.annotation, field.metadata)):
        return f'`"{format_duration(duration_us(default))}"`'
    return f"`{default!r}`".replace("'", '"')
