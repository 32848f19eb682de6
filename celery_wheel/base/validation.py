"""The base of every validated definition, and its errors in plain words."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from celery_wheel.base.durations import duration_us
from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.priority import PRIORITY_NAMES, Priority


class Model(BaseModel):
    # Inputs stay out of tracebacks because some of them are passwords.
    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)


M = TypeVar("M", bound=Model)


def _seconds(value: object) -> float:
    return duration_us(value, "the value") / SECOND_US


def check_priority(value: object) -> Priority:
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


Seconds = Annotated[float, BeforeValidator(_seconds)]
CheckedPriority = Annotated[Priority, BeforeValidator(check_priority)]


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
