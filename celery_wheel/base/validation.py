"""The base of every validated definition, and its errors in plain words."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema
from pydantic_core import ErrorDetails

from celery_wheel.base.durations import duration_us
from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.instants import SECOND_US, read_instant
from celery_wheel.base.priority import PRIORITY_NAMES, Priority

# The key by which a field's JSON Schema tells the CLI and the editor what kind of text it takes.
KIND = "x-kind"


class Model(BaseModel):
    """A record that cannot be changed, and refuses unknown names."""

    # Inputs stay out of tracebacks because some of them are passwords.
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)


M = TypeVar("M", bound=Model)


def _seconds(value: object) -> float:
    return duration_us(value, "the value") / SECOND_US


def check_priority(value: object) -> Priority:
    """Return a priority's name or number, or raise `InvalidError`."""
    for name in PRIORITY_NAMES:
        if value == name:
            return name
    if type(value) is int and 0 <= value <= 255:
        return value
    raise InvalidError(
        f"{value!r} is not a priority. Use {', '.join(PRIORITY_NAMES)} or an integer from 0 to 255."
        + suggest(str(value).lower(), PRIORITY_NAMES),
        "priority",
    )


_DURATION_SCHEMA = WithJsonSchema({"type": ["number", "string"], KIND: "duration"})
_PRIORITY_SCHEMA = {"anyOf": [{"enum": [*PRIORITY_NAMES]}, {"type": "integer", "minimum": 0, "maximum": 255}]}

Seconds = Annotated[float, BeforeValidator(_seconds), _DURATION_SCHEMA]
PositiveSeconds = Annotated[float, Field(gt=0), BeforeValidator(_seconds), _DURATION_SCHEMA]
Instant = Annotated[datetime, BeforeValidator(read_instant), WithJsonSchema({"type": "string", KIND: "time"})]
CheckedPriority = Annotated[
    Priority, BeforeValidator(check_priority), WithJsonSchema({**_PRIORITY_SCHEMA, KIND: "priority"})
]


# Lets one name be given where a list of them is taken.
OneOrMany = BeforeValidator(lambda names: [names] if isinstance(names, str) else names)
# The name of a namespace, a pool or a limit.
SHORT_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"


def check_short_names(names: Iterable[str], noun: str) -> None:
    """Raise `ValueError` for the first that is no `SHORT_NAME`."""
    for name in names:
        if not re.fullmatch(SHORT_NAME, name):
            raise ValueError(
                f"{name!r} cannot name a {noun}. Use up to 64 letters, digits, '_', '.' and '-'."
            )


def validate(model: type[M], values: Mapping[str, Any], prefix: str = "") -> M:
    """Build a model, or raise `InvalidError` for the first bad field. `prefix` precedes the field's name."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        detail = error.errors(include_url=False)[0]
        field = ".".join(str(part) for part in detail["loc"])
        cause = _cause(model, detail)
        raise InvalidError(f"{prefix}{field}: {cause}" if field else cause, field or None) from None


def _cause(model: type[Model], detail: ErrorDetails) -> str:
    match detail["type"]:
        case "extra_forbidden":
            *parents, name = detail["loc"]
            return "there is no such name." + suggest(str(name), _field_names(model, parents))
        case "missing":
            return "this is required."
        case "value_error":
            return str(detail["ctx"]["error"])
        case "literal_error":
            choices = detail["ctx"]["expected"]
            known = choices.replace("'", "").replace(" or ", ", ").split(", ")
            return f"{detail['input']!r} is not one of {choices}." + suggest(str(detail["input"]), known)
    return detail["msg"].replace("Input", "the value") + "."


def _field_names(model: type[Model], path: list[int | str]) -> list[str]:
    for part in path:
        if part in model.model_fields:
            model = _model_within(model.model_fields[str(part)].annotation) or model
    return [field.alias or name for name, field in model.model_fields.items()]


def _model_within(annotation: object) -> type[Model] | None:
    if inner := get_args(annotation):
        return next(filter(None, map(_model_within, inner)), None)
    return annotation if isinstance(annotation, type) and issubclass(annotation, Model) else None
