"""What an output must be, or must contain."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

from .base import Config
from .serialization import register

# Their automaton has a state for each subset.
MOST_PHRASES = 10
Entries = tuple[str | tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class Constraint(Config):
    """Holds for the generated tokens. EOS is allowed only once it is met."""

    def token_ids(self) -> tuple[int, ...]:
        return ()

    def holds_text(self) -> bool:
        """Whether it needs a tokenizer."""
        return True


@dataclasses.dataclass(frozen=True)
class _Listed(Constraint):
    entries: Entries

    # These two take a while for a large set.
    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.entries)

    @functools.cached_property
    def _ids(self) -> tuple[int, ...]:
        return tuple({token for entry in self.entries if not isinstance(entry, str) for token in entry})

    def __hash__(self) -> int:
        return self._hash

    def token_ids(self) -> tuple[int, ...]:
        return self._ids

    def holds_text(self) -> bool:
        return any(isinstance(entry, str) for entry in self.entries)


@register
@dataclasses.dataclass(frozen=True, eq=False)
class Choices(_Listed):
    """The output is one of these texts or id lists. A text is written as it stands, leading space included."""

    def validate(self) -> None:
        if not self.entries:
            raise ValueError("Choices needs at least one entry")


@register
@dataclasses.dataclass(frozen=True, eq=False)
class Phrases(_Listed):
    """Each of these texts or id lists appears in the output. A text is tokenised as it would be after a space."""

    def validate(self) -> None:
        if not all(entry.strip() if isinstance(entry, str) else entry for entry in self.entries):
            raise ValueError("Phrases holds an empty entry")
        if len(self.entries) > MOST_PHRASES:
            raise ValueError(f"there are {len(self.entries)} phrases, and the limit is {MOST_PHRASES}")


@register
@dataclasses.dataclass(frozen=True)
class Regex(Constraint):
    """The whole text matches this pattern, in the syntax of Rust's regex crate."""

    pattern: str


@register
@dataclasses.dataclass(frozen=True)
class JsonSchema(Constraint):
    """The text is JSON under this schema: a dict, its JSON, or a pydantic class. Properties come in its order."""

    schema: str

    def __post_init__(self) -> None:
        schema: Any = self.schema
        if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if isinstance(schema, Mapping):
            object.__setattr__(self, "schema", json.dumps(dict(schema)))
        super().__post_init__()

    def validate(self) -> None:
        try:
            schema = json.loads(self.schema)
        except json.JSONDecodeError as error:
            raise ValueError(f"this is not a JSON schema: {error}") from error
        if not isinstance(schema, dict):
            raise ValueError(f"this is not a JSON schema, which is an object: {self.schema:.60}")
