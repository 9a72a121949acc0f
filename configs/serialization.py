"""Configs to and from JSON. Files hold registered names, so reading one never imports code."""

import json
from collections.abc import Callable
from typing import Any

from .base import Config, suggestion

FORMAT_VERSION = 1

_registry: dict[str, Any] = {}


def register[Named: Callable[..., Any]](item: Named) -> Named:
    """Lets JSON refer to a config class, or to a mask's function, by its name."""
    # The same module may define it again, as a notebook's cell does.
    if (other := _registry.get(item.__name__, item)).__module__ != item.__module__:
        raise ValueError(f"the name {item.__name__!r} is already registered by {other.__module__}; rename yours")
    _registry[item.__name__] = item
    return item


def _name(item: Any) -> str:
    name = getattr(item, "__name__", repr(item))
    if _registry.get(name) is not item:
        raise ValueError(f"{name} cannot go into JSON: only config classes and functions under @decodax.register can")
    return name


def _lookup(name: str) -> Any:
    if name not in _registry:
        raise ValueError(
            f"{name!r} is not registered: import the module where it has @decodax.register, "
            f"or check the name; {suggestion(name, _registry)}"
        )
    return _registry[name]


def _encode(value: Any) -> Any:
    if isinstance(value, Config):
        fields = {name: _encode(getattr(value, name)) for name in value.field_names()}
        unset = [name for name in value.unset_fields() if fields[name] is not None]
        return {"@type": _name(type(value))} | fields | ({"@unset": unset} if unset else {})
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    return value if isinstance(value, int | float | str | None) else {"@function": _name(value)}


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "@function" in value:
        return _lookup(value["@function"])
    kind = _lookup(value.get("@type", ""))
    if not isinstance(kind, type):
        raise ValueError(f"{value['@type']!r} is a function, not a config class")
    left_out = {"@type", "@unset", *value.get("@unset", ())}
    return kind(**{name: _decode(item) for name, item in value.items() if name not in left_out})


def to_json(config: Config) -> str:
    """Every field is written, so that a later change of default leaves the file's meaning alone."""
    return json.dumps({"decodax_format": FORMAT_VERSION, "config": _encode(config)}, indent=2) + "\n"


def from_json(text: str | bytes) -> Any:
    document = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    if not isinstance(document, dict) or not {"decodax_format", "config"} <= document.keys():
        raise ValueError("this is not a decodax config: it needs the keys 'decodax_format' and 'config'")
    if (version := document["decodax_format"]) != FORMAT_VERSION:
        raise ValueError(f"the config has format {version!r}, and this decodax reads {FORMAT_VERSION}; upgrade decodax")
    return _decode(document["config"])
