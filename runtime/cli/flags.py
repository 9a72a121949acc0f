"""The command line's flags."""

from typing import Any

from absl import flags

from ...configs.search import DEFAULT_MAX_NEW_TOKENS
from ..evaluation.metrics import BLEU_TOKENIZERS

# Options that are given as text, and read by `parse_value`.
SEARCH_FLAGS = {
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
_FOR_TEXT = ("prefix", "decoder_prefix", "chat", "system", "add_special_tokens", "skip_special_tokens", "truncate")
_FOR_SPEECH = ("language", "task", "prompt", "timestamps")
_FOR_RESULTS = ("format", "num_return_sequences", "return_live", "output_metrics")
_FOR_REFERENCES = ("source", "reference", "reference_field", "metrics", "bleu_tokenizer")
# The flags that only some commands take.
_ONLY = {
    "generate": (*_FOR_TEXT, *_FOR_RESULTS, "input", "resume", "field", "slots"),
    "inspect": (*_FOR_TEXT, "num_return_sequences"),
    "evaluate": (*_FOR_TEXT, *_FOR_SPEECH, *_FOR_REFERENCES, "field", "slots"),
    "transcribe": (*_FOR_SPEECH, *_FOR_RESULTS, "slots"),
}


def define() -> flags.FlagValues:
    """A new set of all the flags, apart from absl's global one."""
    values = flags.FlagValues()
    values.set_gnu_getopt(True)
    into: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_bool("help", False, "Show this text.", short_name="h", **into)
    flags.DEFINE_string("input", None, "generate: a file with one input a line.", **into)
    flags.DEFINE_string("source", None, "evaluate: a file with one input a line.", **into)
    flags.DEFINE_multi_string("reference", None, "evaluate: a file of right outputs. Repeat it for several.", **into)
    flags.DEFINE_list("metrics", "bleu,chrf", "evaluate: any of bleu, chrf, rouge, exact_match, wer and cer.", **into)
    flags.DEFINE_string(
        "bleu_tokenizer", None, f"evaluate: {', '.join(BLEU_TOKENIZERS)}; by default, it suits the references.", **into
    )
    flags.DEFINE_string("field", None, "The inputs' key in JSON, or column in CSV or TSV; 'text' for .jsonl.", **into)
    flags.DEFINE_string("reference_field", None, "evaluate: the same for references.", **into)
    flags.DEFINE_string("encoding", "utf-8", "Of the files that are read. Output is UTF-8.", **into)
    flags.DEFINE_bool("resume", False, "generate: go on after the answers that --output already holds.", **into)
    flags.DEFINE_string("output", None, "The file to write; for transcribe, also a folder.", **into)
    flags.DEFINE_enum(
        "format",
        "text",
        ["text", "jsonl", "srt", "vtt"],
        "jsonl adds tokens and more; subtitles are transcribe's.",
        **into,
    )
    flags.DEFINE_string("language", None, "Of the speech, such as en or German; by default, it is detected.", **into)
    flags.DEFINE_enum("task", None, ["transcribe", "translate"], "translate writes the speech in English.", **into)
    flags.DEFINE_string("prompt", None, "Text with names and spellings for a transcript to follow.", **into)
    flags.DEFINE_bool("timestamps", None, "Time the segments; by default, for subtitles and beyond 30 s.", **into)
    flags.DEFINE_string("prefix", "", "Text to put before each input, such as 'summarize: '.", **into)
    flags.DEFINE_string("decoder_prefix", None, "Text that each output must continue.", **into)
    flags.DEFINE_bool("chat", False, "Send each input as a user's message through the chat template.", **into)
    flags.DEFINE_string("system", None, "A system message to put first. It implies --chat.", **into)
    flags.DEFINE_bool("add_special_tokens", None, "Turn it off for inputs that already hold them.", **into)
    flags.DEFINE_bool("skip_special_tokens", None, "Turn it off to keep them in the output's text.", **into)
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
    flags.DEFINE_multi_string("option", [], "NAME=VALUE for any other option, such as tools=JSON.", **into)
    for name, meaning in SEARCH_FLAGS.items():
        flags.DEFINE_string(name, None, meaning, **into)
    return values


def check_command(command: str, values: flags.FlagValues) -> None:
    """Raises if a flag was given that only other commands take."""
    restricted = {name for names in _ONLY.values() for name in names}
    for name in sorted(restricted - set(_ONLY[command])):
        if values[name].present:
            raise ValueError(f"{command} does not take --{name}")
    if values.format in ("srt", "vtt") and command != "transcribe":
        raise ValueError(f"{command} does not write subtitles; use --format=text or jsonl")
