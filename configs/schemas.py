"""Refuses the JSON schemas for which outlines-core would allow outputs that do not validate."""

import functools
import json
import operator
from typing import Any

_NOTES = {"$schema", "$id", "$comment", "title", "description", "default", "examples", "$defs", "definitions"}
# It reads the first of these that it finds, and then only the keywords listed with it.
_READ = {
    "properties": {"type", "required", "additionalProperties"},
    "anyOf": set(),
    "prefixItems": {"type"},
    "enum": {"type"},
    "const": {"type"},
    "$ref": set(),
    "pattern": {"type"},
    "format": {"type"},
    "type": {"items", "minItems", "maxItems", "minLength", "maxLength", "additionalProperties", "required"},
}
_TYPES = {"string": [str], "integer": [int], "number": [int, float], "boolean": [bool], "null": [type(None)]}
_TYPES |= {"array": [list], "object": [dict]}


def _refuse(what: str, way_out: str = "remove it") -> None:
    raise ValueError(f"the JSON schema's {what} cannot be enforced; {way_out}")


def _check_keywords(schema: dict[str, Any]) -> None:
    lead = next((name for name in _READ if name in schema), "")
    unread = schema.keys() - _NOTES - {lead} - _READ.get(lead, set())
    if lead == "prefixItems":
        unread -= {name for name in ("minItems", "maxItems") if schema.get(name) == len(schema[lead])}
    if unread:
        _refuse(repr(min(unread)), "remove it, or use enum or pattern")
    if schema.get("format", "uuid") != "uuid":
        _refuse(f"format {schema['format']!r}", "use a pattern")
    if missing := set(schema.get("required", ())) - set(schema.get("properties", ())):
        _refuse(f"required {min(missing)!r}", "add it to the properties")
    for name in schema.get("properties", ()):
        if json.dumps(name, ensure_ascii=False) != f'"{name}"':
            _refuse(f"property {name!r}", "rename it")
    if lead in ("enum", "const") and (names := schema.get("type")):
        types = [kind for name in ([names] if isinstance(names, str) else names) for kind in _TYPES[name]]
        if any(type(value) not in types for value in schema.get("enum", [schema.get("const")])):
            _refuse(f"type {names!r}", f"it contradicts the {lead}")


def check_schema(root: Any) -> None:
    def check(schema: Any, within: tuple[str, ...]) -> None:
        if not isinstance(schema, dict):
            return
        _check_keywords(schema)
        if (reference := schema.get("$ref")) is not None:
            if reference in within or not reference.startswith("#/"):
                _refuse(f"recursive or outside $ref {reference!r}", "spell it out to a fixed depth")
            check(functools.reduce(operator.getitem, reference.split("/")[1:], root), (*within, reference))
        listed = [*schema.get("anyOf", ()), *schema.get("prefixItems", ()), *schema.get("properties", {}).values()]
        for inner in (*listed, schema.get("items"), schema.get("additionalProperties")):
            check(inner, within)

    check(root, ())
