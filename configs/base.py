"""The base of every config: checked when made, and changed only by copying."""

import dataclasses
import difflib
import functools
import math
import numbers
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self


def suggestion(name: str, known: Iterable[str]) -> str:
    """The tail of an error message about a misspelt name."""
    known = sorted(set(known))
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"the choices are: {', '.join(known) or 'none'}"


def _frozen(value: Any) -> Any:
    """Lists and NumPy values become the hashable Python values they stand for, and a mapping becomes its pairs."""
    if type(value) in (int, str):
        return value
    if isinstance(value, Mapping):
        value = list(value.items())
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | range) else value


def _fits(value: Any, hint: Any) -> bool:
    if type(value) is hint and hint is not float:
        return True
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin is tuple and arguments[-1] is Ellipsis:
        return isinstance(value, tuple) and all(_fits(item, arguments[0]) for item in value)
    if origin is tuple:
        return isinstance(value, tuple) and len(value) == len(arguments) and all(map(_fits, value, arguments))
    if hint in (int, float):
        kind = numbers.Integral if hint is int else numbers.Real
        return isinstance(value, kind) and not isinstance(value, bool) and math.isfinite(value)
    return hint is Any or isinstance(value, origin or hint)


_hints = functools.cache(typing.get_type_hints)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Subclass this as a frozen, keyword-only dataclass, and put checks beyond the types in `validate`."""

    def __new__(cls, *_: Any, **fields: Any) -> Self:
        for name in fields:
            cls._require_field(name)
        config = super().__new__(cls)
        object.__setattr__(config, "_named", frozenset(fields))
        return config

    def __post_init__(self) -> None:
        for name in self.field_names():
            value = _frozen(getattr(self, name))
            hint = _hints(type(self))[name]
            if not _fits(value, hint):
                wanted = hint.__name__ if isinstance(hint, type) else str(hint).replace("typing.", "")
                raise ValueError(f"{type(self).__name__}.{name} must be {wanted}, got {value!r}")
            object.__setattr__(self, name, value)
        self.validate()

    def validate(self) -> None:
        """Raises ValueError if the fields do not make sense."""

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def named_fields(self) -> frozenset[str]:
        """The fields that were given by name, when it was made or overridden."""
        return vars(self)["_named"]

    def unset_fields(self) -> list[str]:
        """The fields whose values only stand in for those of a checkpoint's defaults. A model's config has none."""
        return []

    @classmethod
    def _require_field(cls, name: str) -> None:
        if name not in cls.field_names():
            raise ValueError(f"{cls.__name__} has no field {name!r}; {suggestion(name, cls.field_names())}")

    def _at_least(self, lowest: int, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value < lowest:
                raise ValueError(f"{type(self).__name__}.{name} must be at least {lowest}, got {value}")

    def _at_most(self, highest: int, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value > highest:
                raise ValueError(f"{type(self).__name__}.{name} must be at most {highest}, got {value}")

    def _positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and value <= 0:
                raise ValueError(f"{type(self).__name__}.{name} must be above 0, got {value}")

    def _rates(self, *names: str) -> None:
        for name in names:
            if not 0 <= (value := getattr(self, name)) < 1:
                raise ValueError(f"{type(self).__name__}.{name} must be in [0, 1), got {value}")

    def override(self, changes: Mapping[str, Any] | None = None, /, **fields: Any) -> Self:
        """A copy with changes by dotted path, validated once all of them are made.

        >>> config.override({"block.attention.num_kv_heads": 2}, num_layers=4)
        """
        direct = {}
        nested = {}
        for path, value in {**(changes or {}), **fields}.items():
            name, _, rest = path.partition(".")
            self._require_field(name)
            if rest:
                nested.setdefault(name, {})[rest] = value
            else:
                direct[name] = value
        for name, inner in nested.items():
            child = direct.get(name, getattr(self, name))
            if not isinstance(child, Config):
                raise ValueError(f"cannot set {name}.{next(iter(inner))}: {name} is {child!r}, not a config")
            direct[name] = child.override(inner)
        copy = dataclasses.replace(self, **direct)
        object.__setattr__(copy, "_named", self.named_fields().union(direct))
        return copy
