"""From a file's bytes to plain values."""

import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, Literal, get_args

import tomli

from celery_wheel.base.errors import ConfigError, InvalidError
from celery_wheel.contrib.files.problems import Place, Problem, UnreadableError, at, syntax_problem

Format = Literal["yaml", "toml", "json"]
FORMATS: tuple[Format, ...] = get_args(Format)

# TOML has no null, so this stands for it, in the manner of kombu's markers.
NONE = {"__type__": "none"}
TWICE = "is given twice. Rename or remove one."


def format_of(name: str) -> Format:
    suffix = PurePath(name).suffix.lower()
    for format in FORMATS:
        if suffix.replace("yml", "yaml") == f".{format}":
            return format
    raise InvalidError(f"{name} does not end in .yaml, .yml, .toml or .json. Rename it, or give --format.")


def parse(data: bytes, format: Format, lines: dict[Place, int] | None = None) -> Any:
    """Parse a file. `lines` is filled with the line of each place, if the format's parser tells them."""
    try:
        text = data.decode(json.detect_encoding(data))
        if format == "yaml":
            return _parse_yaml(text, lines)
        return _parse_json(text) if format == "json" else _parse_toml(text)
    except UnicodeDecodeError as error:
        problem = Problem(
            "This is not UTF-8. Save the file as UTF-8.", line=data.count(b"\n", 0, error.start) + 1
        )
    except (json.JSONDecodeError, tomli.TOMLDecodeError) as error:
        problem = syntax_problem(format, text, error.lineno, error.colno, error.msg)
    except RecursionError:
        problem = Problem("The file is nested too deeply.")
    except ValueError as error:
        problem = Problem(f"A value cannot be read: {error}.")
    raise UnreadableError(problem)


def _parse_yaml(text: str, lines: dict[Place, int] | None) -> Any:
    try:
        from celery_wheel.contrib.files.yaml_parser import parse_yaml
    except ImportError:
        raise ConfigError(
            "Reading YAML needs the extra celery-wheel[yaml], with PyYAML built on libyaml."
        ) from None
    return parse_yaml(text, lines)


def _parse_json(text: str) -> Any:
    repeats: list[tuple[dict[str, Any], str]] = []

    def mapping_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            last = {key: index for index, (key, _) in enumerate(pairs)}
            repeats.extend((mapping, key) for index, (key, _) in enumerate(pairs) if last[key] != index)
        return mapping

    document = json.loads(text, object_pairs_hook=mapping_of)
    if repeats:
        places = {id(value): place for place, value in _collections(document)}
        raise UnreadableError(
            *(at((*places[id(one)], key), TWICE) for one, key in repeats if id(one) in places)
        )
    return document


def _parse_toml(text: str) -> Any:
    document = tomli.loads(text)
    return _with_nones(document) if "__type__" in text else document


def _with_nones(value: Any) -> Any:
    if isinstance(value, dict):
        return None if value == NONE else {key: _with_nones(inner) for key, inner in value.items()}
    return list(map(_with_nones, value)) if isinstance(value, list) else value


def _collections(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, dict | list):
        yield place, value
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _collections(inner, (*place, key))
