"""What an output must be, or must contain."""

import dataclasses
import functools
import json
from collections.abc import Mapping

from .base import Config
from .schemas import check_schema
from .serialization import register

# Their automaton has a state for each subset.
MOST_PHRASES = 10
Entries = tuple[str | tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class Constraint(Config):
    """Holds for the generated tokens. EOS is allowed only once it is met."""

    def token_ids(self) -> tuple[int, ...]:
        return ()


@dataclasses.dataclass(frozen=True)
class _Listed(Constraint):
    entries: Entries

    @functools.cached_property
    def _summary(self) -> tuple[int, tuple[int, ...]]:
        """The hash and the ids, which take a while for a large set."""
        ids = {token for entry in self.entries if not isinstance(entry, str) for token in entry}
        return hash(self.entries), tuple(ids)

    def __hash__(self) -> int:
        return self._summary[0]

    def token_ids(self) -> tuple[int, ...]:
        return self._summary[1]


@register
@dataclasses.dataclass(frozen=True, eq=False)
class Choices(_Listed):
    """The output is one of these texts or id lists. A text is tokenised as it stands, leading space included."""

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
    """The text is JSON under this schema, which is a dict or its JSON. Properties come in the schema's order."""

    schema: str

    def __post_init__(self) -> None:
        if isinstance(self.schema, Mapping):
            object.__setattr__(self, "schema", json.dumps(self.schema))
        super().__post_init__()

    def validate(self) -> None:
        try:
            check_schema(json.loads(self.schema))
        except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"this is not a JSON schema: {error}") from error
