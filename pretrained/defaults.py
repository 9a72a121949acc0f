"""Generation defaults to and from generation_config.json."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..configs import options, serialization
from ..configs.base import suggestion


class Defaults(NamedTuple):
    """A checkpoint's generation settings: those that decodax or transformers acts on, and the rest as they were."""

    used: dict[str, Any]
    unused: dict[str, Any]


def _is_used(name: str) -> bool:
    return name in options.KNOWN or name in options.INERT or name in options.OF_SPEECH


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if isinstance(value, dict) and "decodax_format" in value:
        return serialization.from_json(json.dumps(value))
    return value


def _decode_setting(name: str, value: Any) -> Any:
    if name == "logit_bias" and isinstance(value, dict):
        # JSON's keys are strings.
        return {int(token): amount for token, amount in value.items()}
    return _decode(value)


def from_document(document: Mapping[str, Any], where: str) -> Defaults:
    """The settings in a parsed generation_config.json. `where` names the file in errors."""
    found = Defaults({}, {})
    for name, value in document.items():
        if not _is_used(name):
            found.unused[name] = value
            continue
        try:
            found.used[name] = _decode_setting(name, value)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{where} has a {name} that cannot be read: {error}") from error
    return found


def _encode(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, list | tuple | range):
        return [_encode(item) for item in value]
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise ValueError("its keys are not all strings, as JSON's are")
        return {key: _encode(item) for key, item in value.items()}
    # A registered config or function. Anything else is refused here.
    return json.loads(serialization.to_json(value))


def _encode_setting(name: str, value: Any) -> Any:
    if name == "logit_bias" and isinstance(value, Mapping):
        tokens = _encode(list(value))
        if not all(type(token) is int for token in tokens):
            raise ValueError("its keys must be token ids")
        value = {str(token): amount for token, amount in zip(tokens, value.values(), strict=True)}
    encoded = _encode(value)
    _decode_setting(name, encoded)
    return encoded


def to_document(defaults: Defaults) -> dict[str, Any]:
    """The contents of generation_config.json. Raises for a setting that would not open as it was saved."""
    document = dict(defaults.unused)
    for name, value in defaults.used.items():
        # transformers' own notes, such as _from_model_config, start with an underscore.
        if not _is_used(name) and value is not None and not name.startswith("_"):
            raise ValueError(
                f"the defaults set {name!r}, which is not an option, so loading would leave it out; "
                f"{suggestion(name, options.KNOWN)}"
            )
        try:
            document[name] = _encode_setting(name, value)
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"the default {name}={value!r:.80} cannot be saved: {error}; take it out of the defaults before saving"
            ) from error
    return document
