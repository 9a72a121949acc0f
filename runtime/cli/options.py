"""The library's keyword arguments that the flags stand for."""

import contextlib
import json
from typing import Any

from absl.flags import FlagValues

from ...configs.constraints import Choices, Constraint, JsonSchema, Phrases, Regex
from .flags import SEARCH_FLAGS
from .items import ItemFile, read_items
from .text_files import read_lines

# Options whose flags absl parses. Each is passed on only when it is given.
_TYPED_FLAGS = (
    *("do_sample", "output_metrics", "stop_strings", "return_live"),
    *("add_special_tokens", "skip_special_tokens"),
    *("language", "task", "prompt", "timestamps"),
)
_CONSTRAINT_FLAGS = ("choices", "json_schema", "regex", "phrases")
_JSON_OPTIONS = ("tools", "chat_template_kwargs")
# Arguments of `Generator`, `Evaluator` and `inspect`, and what has no spelling as text.
_NOT_OPTIONS = (
    *("self", "inputs", "item", "config", "decoder_prefixes", "key", "progress", "processors", "mesh", "metrics"),
    *("tokenizer", "sources", "references", "defaults", "tokenizer_config"),
    *("generator", "path", "constraint", "first_index", "cross_attention_data", "cross_attention_logit_biases"),
    *("audio", "strict"),
)


def parse_value(text: str) -> Any:
    """The value that a flag's text spells: JSON, a number, or true, false and none in any case, or else the text."""
    with contextlib.suppress(ValueError):
        return json.loads(text)
    # Lowering the case would change any string inside.
    if '"' not in text:
        with contextlib.suppress(ValueError):
            return json.loads(text.lower().replace("none", "null"))
    with contextlib.suppress(ValueError):
        return float(text)
    return text


def _named_option(option: str, values: FlagValues) -> dict[str, Any]:
    name, equals, text = option.partition("=")
    if not equals or name in values or name in _NOT_OPTIONS:
        raise ValueError(f"--option takes NAME=VALUE for a search option that has no flag of its own, got {option!r}")
    if name not in _JSON_OPTIONS:
        return {name: parse_value(text)}
    try:
        return {name: json.loads(text)}
    except json.JSONDecodeError as error:
        raise ValueError(f"--option {name} takes JSON, in quotes for the shell, got {text!r:.80}: {error}") from None


def _constraint(values: FlagValues) -> Constraint | None:
    given = [name for name in _CONSTRAINT_FLAGS if values[name].present]
    if len(given) > 1:
        raise ValueError(f"a search takes one constraint, got --{given[0]} and --{given[1]}")
    if "choices" in given:
        way_out = "give --choices one text a line, or a JSON array of texts"
        items = read_items(ItemFile(path=values.choices, encoding=values.encoding, way_out=way_out))
        return Choices(tuple(item.value for item in items if item.value is not None))
    if "json_schema" in given:
        return JsonSchema("\n".join(read_lines(values.json_schema, values.encoding)))
    if "regex" in given:
        return Regex(values.regex)
    if "phrases" in given:
        return Phrases(values.phrases)
    return None


def search_options(values: FlagValues) -> dict[str, Any]:
    """The keyword arguments that every command passes on."""
    options = {name: parse_value(getattr(values, name)) for name in SEARCH_FLAGS if values[name].present}
    options |= {name: values[name].value for name in _TYPED_FLAGS if values[name].present}
    for option in values.option:
        options |= _named_option(option, values)
    for name in ("output_metrics", "output_attentions", "return_live"):
        if options.get(name) and values.format != "jsonl":
            raise ValueError(f"text output cannot show {name}; add --format=jsonl")
    constraint = _constraint(values)
    if constraint is not None:
        options["constraint"] = constraint
    return options | {"truncate": values.truncate, "decoder_prefix": values.decoder_prefix}


def constraint_files(values: FlagValues) -> list[str]:
    """The files that the constraint is read from, which no output may replace."""
    return [path for path in (values.choices, values.json_schema) if path]


def check_encoding_has_a_file(values: FlagValues) -> None:
    """Raises if --encoding would be ignored by a command whose inputs are TEXT arguments."""
    if values["encoding"].present and not constraint_files(values):
        raise ValueError("--encoding is for files, and TEXT arguments are read as the terminal gives them")
