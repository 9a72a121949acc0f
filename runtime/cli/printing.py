"""Results as lines of output."""

import collections
import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

from .terminal import tell

# Whatever some reader or other takes for a line's end.
_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_JSON_ESCAPES = {ord(character): json.dumps(character)[1:-1] for character in _BREAKS}
_CAUSES = {
    "length": "reached the length limit; raise --max_new_tokens for more",
    "context": "ran out of the model's positions",
    "dead_end": "had every next token banned, or left a constraint unmet",
    "nan": "stopped because the model gave NaN",
}


def plain(value: Any) -> Any:
    """A result, or a part of one, without the fields that were not asked for."""
    if dataclasses.is_dataclass(value):
        return {name: plain(part) for name, part in vars(value).items() if part is not None}
    if isinstance(value, list):
        return [plain(part) for part in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    # JSON has no -inf, which an empty slot scores.
    return None if isinstance(value, float) and not math.isfinite(value) else value


def one_line(text: str) -> str:
    """A text as one line, with its line breaks escaped as in JSON and its backslashes doubled."""
    return text.replace("\\", "\\\\").translate(_JSON_ESCAPES) + "\n"


def json_line(fields: dict[str, Any]) -> str:
    """A JSON object as one line, whatever a reader takes for a line's end."""
    return json.dumps(fields, ensure_ascii=False).translate(_JSON_ESCAPES) + "\n"


def record(item: Any, results: Sequence[Any], form: str, count: int, escaped: bool) -> str:
    """All the output for one input: a JSON line, or `count` texts, which are one line each if `escaped`."""
    if form == "jsonl":
        return json_line({"input": item, "results": plain(list(results))})
    texts = [result.text for result in results] or [""] * count
    return "".join(one_line(text) if escaped else f"{text}\n" for text in texts)


def report(reasons: collections.Counter[str]) -> int:
    """Says which outputs did not end by themselves, since plain text cannot show it. Returns the exit status."""
    for reason, cause in _CAUSES.items():
        if reasons[reason]:
            tell(f"{reasons[reason]} of {reasons.total()} outputs {cause}")
    return 1 if reasons["nan"] else 0
