"""Readies a JSON schema for llguidance, and refuses the few that it would enforce wrongly."""

from collections.abc import Iterator
from typing import Any

# llguidance reads numbers as 64-bit floats.
_LARGEST_EXACT = 2**53
_HOLD_SCHEMAS = ("items", "additionalProperties", "prefixItems", "anyOf", "oneOf", "allOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_VALUES = ("const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# Whatever a schema's own "x-guidance" says, nothing is approximated. Free white space would let a model idle for ever.
_OPTIONS = {
    "lenient": False,
    "coerce_one_of": False,
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ?",
    "key_separator": ": ?",
}


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema and all those within it."""
    if isinstance(schema, list):
        for one in schema:
            yield from _parts(one)
    elif isinstance(schema, dict):
        yield schema
        named = [list(schema[key].values()) for key in _HOLD_NAMED_SCHEMAS if isinstance(schema.get(key), dict)]
        yield from _parts([schema.get(key) for key in _HOLD_SCHEMAS] + named)


def _integers(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, list | dict):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _integers(inner)


def _required(part: dict[str, Any]) -> list[Any]:
    return part["required"] if isinstance(part.get("required"), list) else []


def _check(part: dict[str, Any]) -> None:
    for number in _integers([part.get(key) for key in _VALUES]):
        if abs(number) > _LARGEST_EXACT:
            raise ValueError(f"the JsonSchema cannot be enforced: {number} is beyond 2**53; use a string for it")
    least = part.get("minProperties")
    # One name could be written twice, and would count twice.
    if isinstance(least, int) and least > max(1, len(_required(part))):
        raise ValueError(f"the JsonSchema cannot be enforced: minProperties={least}; list the properties as required")


def _combines(part: dict[str, Any]) -> bool:
    """Whether one object may get its properties from several schemas, none of which then lists them all."""
    keys = part.keys()
    return bool(keys & {"allOf", "oneOf"} or (keys & {"anyOf", "$ref"} and keys & {"properties", "required"}))


def prepared(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema, changed in place so that an object has only the properties that it lists, unless it asks for more."""
    parts = list(_parts(schema))
    for part in parts:
        _check(part)
    if not any(map(_combines, parts)):
        for part in parts:
            listed = part.get("properties")
            if listed and isinstance(listed, dict) and all(name in listed for name in map(str, _required(part))):
                part.setdefault("additionalProperties", False)
    return schema | {"x-guidance": _OPTIONS}
