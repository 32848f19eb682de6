"""The OpenAPI document, which is made from the routes' signatures and models."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import fields
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, create_model

from celery_wheel.base.page import Page
from celery_wheel.base.validation import Model
from celery_wheel.flower.web.calling import parameters_of
from celery_wheel.flower.web.redacting import answer_of
from celery_wheel.flower.web.routing import Json, Route

_LARGEST_BATCH = Field(max_length=10_000)
Batch = Annotated[list[Json], _LARGEST_BATCH]

_REFUSALS = "400 bad input, 401 no login, 403 not allowed, 404 not found, 409 conflict, 413 too large, 503 no database"


class Refusal(BaseModel):
    """Why a request was refused, and the field at fault if there is one."""

    error: str
    field: str | None


def described_as(shown: Any) -> Any:
    """Make an annotation that documents a value as this type, and leaves checking it to the API."""
    return BeforeValidator(lambda value: value, json_schema_input_type=shown)


def batch_of(model: type[Model]) -> Any:
    """Make an annotation that documents a `Batch` as entries of this model."""
    return described_as(Annotated[list[model], _LARGEST_BATCH])  # type: ignore[valid-type]


def page_of(item: Any) -> Json:
    """Give the fields of the answer that `paged` makes."""
    return {"items": list[item], "next": str | None}


def paged(page: Page[Any], **options: Any) -> Json:
    """Turn a page of records into an answer. `options` are those of their `to_json`."""
    return {"items": [answer_of(one, **options) for one in page], "next": page.next}


def shape_of(record: type, **more: Any) -> type[BaseModel]:
    """Describe a dataclass's `to_json`: its public fields, and those given here."""
    types = get_type_hints(record)
    public = {field.name: types[field.name] for field in fields(record) if not field.name.startswith("_")}
    return _model(record.__name__, public | more)


def describe(routes: Iterable[Route]) -> Json:
    """Make the document for the REST routes among these."""
    rest = [route for route in routes if route.kind == "rest"]
    types: dict[Any, Any] = {"refusal": Refusal}
    for route in rest:
        name = route.function.__name__.title().replace("_", "")
        is_fields = isinstance(route.answer, dict)
        types[route.function, "request"] = create_model(
            name, __base__=route.takes, **parameters_of(route.function)
        )
        types[route.function, "answer"] = _model(f"{name}Answer", route.answer) if is_fields else route.answer
    found, shared = TypeAdapter.json_schemas(
        [(key, "validation", TypeAdapter(one)) for key, one in types.items()],
        ref_template="#/components/schemas/{model}",
    )
    schemas, components = {key: schema for (key, _), schema in found.items()}, shared["$defs"]
    paths: dict[str, Json] = {}
    for route in rest:
        request = components.pop(schemas[route.function, "request"]["$ref"].rpartition("/")[2])
        paths.setdefault(route.path, {})[route.method.lower()] = {
            "operationId": route.function.__name__,
            "summary": inspect.getdoc(route.function),
            "tags": [route.feature],
            **_request(route, request),
            "responses": {
                str(route.status): _content(schemas[route.function, "answer"], "Success"),
                "default": _content(schemas["refusal"], _REFUSALS),
            },
        }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "celery_wheel",
            "version": "1",
            "description": "Served by Flower, under its login.",
        },
        "servers": [{"url": "../.."}],
        "security": [{"basic": []}, {}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"basic": {"type": "http", "scheme": "basic"}},
        },
    }


def _request(route: Route, schema: Json) -> Json:
    """Share a route's values out among the path, the query and the body."""
    in_path, required = re.findall(r"{(\w+)}", route.path), schema.get("required", [])
    parameters, body = [], {}
    for name, value in schema["properties"].items():
        if name in in_path or route.method in ("GET", "DELETE"):
            place = "path" if name in in_path else "query"
            parameters.append({"name": name, "in": place, "required": name in required, "schema": value})
        else:
            body[name] = value
    if not body:
        return {"parameters": parameters}
    whole = {"type": "object", "properties": body, "required": [name for name in required if name in body]}
    return {"parameters": parameters, "requestBody": _content(whole, "The values")}


def _content(schema: Json, description: str) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _model(name: str, types: Json) -> type[BaseModel]:
    required: Json = {field: (kind, ...) for field, kind in types.items()}
    return create_model(name, **required)
