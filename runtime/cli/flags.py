"""The command line's flags, and the search options that they stand for."""

import contextlib
import json
from typing import Any

from absl import flags

from ...configs.constraints import Choices, Constraint, JsonSchema, Phrases, Regex
from ...configs.search import DEFAULT_MAX_NEW_TOKENS
from .text_files import read_lines

_SEARCH_FLAGS = {
    "num_beams": "1 is greedy search.",
    "num_return_sequences": "Results for each input.",
    "max_new_tokens": f"The most tokens to generate; {DEFAULT_MAX_NEW_TOKENS} if the checkpoint sets no limit.",
    "min_new_tokens": "The fewest tokens to generate before EOS.",
    "max_length": "As max_new_tokens, but counting the decoder's prefix.",
    "min_length": "As min_new_tokens, but counting the decoder's prefix.",
    "length_penalty": "The exponent of the length that divides a beam's score.",
    "length_penalty_form": "power or gnmt.",
    "rule": "Whose beam search to run: transformers, axlearn or ctranslate2.",
    "early_stopping": "true, false or never, for transformers' rule.",
    "patience": "For ctranslate2's rule, it stops once num_beams times this many have finished.",
    "num_beam_groups": "Diverse beam search, in this many groups.",
    "diversity_penalty": "For taking a token that an earlier group has just taken.",
    "repetition_penalty": "Above 1 discourages tokens that have appeared.",
    "no_repeat_ngram_size": "Bans repeating any n-gram of this size.",
    "eos_token_id": "An id, or a list such as [1,2].",
    "bad_words_ids": "Banned id sequences, such as [[5],[6,7]].",
    "suppress_tokens": "Ids that are never generated.",
    "begin_suppress_tokens": "Ids that are not generated first.",
    "forced_bos_token_id": "The first token; none turns it off.",
    "forced_eos_token_id": "The last token at the length limit; none turns it off.",
    "stop_sequences": "Id sequences that end an output, such as [[5],[6,7]].",
    "presence_penalty": "Is taken off the score of each token that has been generated.",
    "frequency_penalty": "Is taken off once for each time.",
    "logit_bias": "Pairs of an id and an amount to add, such as [[5,-2.0]].",
    "temperature": "Divides the scores when sampling; 0 is greedy.",
    "top_k": "Samples among this many tokens.",
    "top_p": "Samples among the top tokens whose probabilities reach this sum.",
    "min_p": "Samples among tokens with at least this share of the top probability.",
    "prompt_lookup_num_tokens": "Drafts this many tokens a pass from earlier text; faster when the output copies it.",
    "seed": "Makes sampling repeatable.",
}
_TYPED_SEARCH_FLAGS = ("do_sample", "output_metrics", "stop_strings", "return_live")
# Arguments of `Generator` and `Evaluator`, and what has no spelling as text.
_NOT_OPTIONS = (
    *("self", "inputs", "item", "config", "decoder_prefixes", "key", "progress", "processors", "mesh", "metrics"),
    *(
        "tokenizer",
        "sources",
        "references",
        "defaults",
        "tokenizer_config",
        "generator",
        "path",
        "constraint",
        "widest",
    ),
)
# The flags that only some commands take.
_ONLY = {
    "generate": ("input", "field", "format", "slots", "num_return_sequences", "return_live", "output_metrics"),
    "inspect": ("num_return_sequences",),
    "evaluate": ("source", "reference", "field", "reference_field", "metrics", "slots"),
}


def define() -> flags.FlagValues:
    values = flags.FlagValues()
    values.set_gnu_getopt(True)
    into: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_bool("help", False, "Show this text.", short_name="h", **into)
    flags.DEFINE_string("input", None, "generate: a file with one input a line.", **into)
    flags.DEFINE_string("source", None, "evaluate: a file with one input a line.", **into)
    flags.DEFINE_multi_string("reference", None, "evaluate: a file of right outputs. Repeat it for several.", **into)
    flags.DEFINE_list("metrics", "bleu,chrf", "evaluate: any of bleu, chrf, rouge and exact_match.", **into)
    flags.DEFINE_string("field", None, "Read inputs from this field of JSON Lines; 'text' for a .jsonl file.", **into)
    flags.DEFINE_string("reference_field", None, "evaluate: the same for references.", **into)
    flags.DEFINE_string("encoding", "utf-8", "Of the files that are read. Output is UTF-8.", **into)
    flags.DEFINE_string("output", None, "The file to write.", **into)
    flags.DEFINE_enum("format", "text", ["text", "jsonl"], "generate: jsonl adds tokens, scores and reasons.", **into)
    flags.DEFINE_string("prefix", "", "Text to put before each input, such as 'summarize: '.", **into)
    flags.DEFINE_string("decoder_prefix", None, "Text that each output must continue.", **into)
    flags.DEFINE_bool("chat", False, "Send each input as a user's message through the chat template.", **into)
    flags.DEFINE_bool("truncate", False, "Cut inputs that exceed the model's positions.", **into)
    flags.DEFINE_enum(
        "dtype", "float32", ["float32", "bfloat16", "float16", "int8"], "Of the weights in memory.", **into
    )
    flags.DEFINE_string("revision", None, "A branch, tag or commit on the hub.", **into)
    flags.DEFINE_integer("slots", None, "How many inputs decode at once.", lower_bound=1, **into)
    flags.DEFINE_bool("do_sample", None, "Draw tokens at random.", **into)
    flags.DEFINE_bool("output_metrics", None, "Add each step's uncertainty to jsonl.", **into)
    flags.DEFINE_multi_string("stop_strings", None, "Text that ends an output. Repeat the flag for several.", **into)
    flags.DEFINE_bool("return_live", None, "Add the unfinished beams to jsonl.", **into)
    flags.DEFINE_string("choices", None, "A file whose lines are the only allowed outputs.", **into)
    flags.DEFINE_string("regex", None, "A pattern that each output must match.", **into)
    flags.DEFINE_string("json_schema", None, "A file with the schema that each output must fit.", **into)
    flags.DEFINE_multi_string("phrases", None, "Text that each output must hold. Repeat the flag for several.", **into)
    flags.DEFINE_multi_string("option", [], "NAME=VALUE for any other search option.", **into)
    for name, meaning in _SEARCH_FLAGS.items():
        flags.DEFINE_string(name, None, meaning, **into)
    return values


def parse_value(text: str) -> Any:
    """JSON, or true, false and none in any case; anything else is a word."""
    for read in (json.loads, lambda text: json.loads(text.lower().replace("none", "null")), float):
        with contextlib.suppress(ValueError):
            return read(text)
    return text


def check_command(command: str, values: flags.FlagValues) -> None:
    for name in sorted({name for names in _ONLY.values() for name in names} - set(_ONLY[command])):
        if values[name].present:
            raise ValueError(f"{command} does not take --{name}")


def _constraint(values: flags.FlagValues) -> dict[str, Constraint]:
    makers = {
        "choices": lambda path: Choices(tuple(line for line in read_lines(path, values.encoding) if line.strip())),
        "json_schema": lambda path: JsonSchema("\n".join(read_lines(path, values.encoding))),
        "regex": Regex,
        "phrases": Phrases,
    }
    if len(given := [name for name in makers if values[name].present]) > 1:
        raise ValueError(f"a search takes one constraint, got --{given[0]} and --{given[1]}")
    return {"constraint": makers[name](values[name].value) for name in given}  # noqa: B035 (there is at most one)


def search_options(values: flags.FlagValues) -> dict[str, Any]:
    """The keyword arguments that every command passes on."""
    options = {name: parse_value(getattr(values, name)) for name in _SEARCH_FLAGS if values[name].present}
    options |= {name: values[name].value for name in _TYPED_SEARCH_FLAGS if values[name].present}
    for option in values.option:
        name, equals, value = option.partition("=")
        if not equals or name in (*values, *_NOT_OPTIONS):
            raise ValueError(
                f"--option takes NAME=VALUE for a search option that has no flag of its own, got {option!r}"
            )
        options[name] = parse_value(value)
    for name in ("output_metrics", "output_attentions", "return_live"):
        if options.get(name) and values.format != "jsonl":
            raise ValueError(f"text output cannot show {name}; add --format=jsonl")
    return options | _constraint(values) | {"truncate": values.truncate, "decoder_prefix": values.decoder_prefix}
