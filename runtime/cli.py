"""The command line. JAX is imported only once there is work to do."""

import contextlib
import dataclasses
import json
import math
import os
import pathlib
import re
import sys
from collections.abc import Sequence
from typing import Any

import platformdirs
from absl import flags

from ..configs.base import suggestion
from ..configs.search import DEFAULT_MAX_NEW_TOKENS

USAGE = """usage: decodax generate MODEL [TEXT...] [flags]

MODEL is a folder or a Hugging Face id. Inputs are the TEXT arguments, or else the lines of --input or standard input.
Search flags that are not given come from the checkpoint. Put -- before a text that starts with a dash.
"""

_SEARCH_FLAGS = {
    "num_beams": "1 is greedy search.",
    "num_return_sequences": "Results for each input.",
    "max_new_tokens": f"The most tokens to generate; {DEFAULT_MAX_NEW_TOKENS} if the checkpoint sets no limit.",
    "min_new_tokens": "The fewest tokens to generate before EOS.",
    "max_length": "As max_new_tokens, but counting the decoder's prefix.",
    "min_length": "As min_new_tokens, but counting the decoder's prefix.",
    "length_penalty": "The exponent of the length that divides a beam's score.",
    "length_penalty_form": "power or gnmt.",
    "early_stopping": "true, false or never.",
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
    "seed": "Makes sampling repeatable.",
}
# Arguments of `Generator`'s methods, and what has no spelling as text.
_NOT_OPTIONS = ("self", "inputs", "item", "config", "decoder_prefixes", "key", "progress", "processors")


def _flags() -> flags.FlagValues:
    values = flags.FlagValues()
    values.set_gnu_getopt(True)
    into: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_bool("help", False, "Show this text.", short_name="h", **into)
    flags.DEFINE_string("input", None, "A UTF-8 file with one input a line.", **into)
    flags.DEFINE_string("output", None, "A file to write in place of standard output.", **into)
    flags.DEFINE_enum("format", "text", ["text", "jsonl"], "jsonl adds tokens, scores and finish reasons.", **into)
    flags.DEFINE_string("prefix", "", "Text to put before each input, such as 'summarize: '.", **into)
    flags.DEFINE_string("decoder_prefix", None, "Text that each output must continue.", **into)
    flags.DEFINE_bool("chat", False, "Send each input as a user's message through the chat template.", **into)
    flags.DEFINE_bool("truncate", False, "Cut inputs that exceed the model's positions.", **into)
    flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16", "float16"], "Of the weights in memory.", **into)
    flags.DEFINE_string("revision", None, "A branch, tag or commit on the hub.", **into)
    flags.DEFINE_integer("slots", None, "How many inputs decode at once.", lower_bound=1, **into)
    flags.DEFINE_bool("do_sample", None, "Draw tokens at random.", **into)
    flags.DEFINE_bool("output_metrics", None, "Add each step's uncertainty to jsonl.", **into)
    flags.DEFINE_multi_string("stop_strings", None, "Text that ends an output. Repeat the flag for several.", **into)
    flags.DEFINE_multi_string("option", [], "NAME=VALUE for any other search option.", **into)
    for name, meaning in _SEARCH_FLAGS.items():
        flags.DEFINE_string(name, None, meaning, **into)
    return values


def _value(text: str) -> Any:
    """Numbers, lists and true, false and none, in any case; anything else is a word."""
    for read in (lambda text: json.loads(text.lower().replace("none", "null")), float):
        with contextlib.suppress(ValueError):
            return read(text)
    return text


def _lines(path: str | None) -> list[str]:
    data = sys.stdin.buffer.read() if path in (None, "-") else pathlib.Path(path).read_bytes()
    try:
        # Not `str.splitlines`: it also breaks at characters that editors do not count as a line's end.
        return [line.decode("utf-8-sig") for line in data.splitlines()]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path or 'standard input'} is not UTF-8 text; save it as UTF-8 ({error})") from error


def _keep_compiled_programs() -> None:
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # pyright: ignore[reportAttributeAccessIssue]
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("decodax") / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _load(model: str, values: flags.FlagValues) -> Any:
    from .generator import load

    _keep_compiled_programs()
    generator = load(model, dtype=values.dtype, revision=values.revision)
    if generator.tokenizer is None:
        raise ValueError(f"{model} has no tokenizer.json, so it cannot read text")
    return generator


def _plain(value: Any) -> Any:
    """A result, or a part of one, without the fields that were not asked for."""
    if dataclasses.is_dataclass(value):
        return {name: _plain(part) for name, part in vars(value).items() if part is not None}
    if hasattr(value, "tolist"):
        return value.tolist()
    # JSON has no -inf, which an empty slot scores.
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _format(text: str, results: Sequence[Any], form: str, one_line: bool, count: int) -> str:
    if form == "jsonl":
        return json.dumps({"input": text, "results": [_plain(one) for one in results]}, ensure_ascii=False) + "\n"
    texts = [result.text for result in results] or [""] * count
    if one_line:
        texts = [text.replace("\\", "\\\\").replace("\n", "\\n").replace("\r", "\\r") for text in texts]
    return "".join(f"{text}\n" for text in texts)


def _report(results: Sequence[Sequence[Any]]) -> int:
    """Says which outputs did not end by themselves, since plain text cannot show it."""
    causes = {
        "length": "reached the length limit; raise --max_new_tokens for more",
        "context": "ran out of the model's positions",
        "dead_end": "had every next token banned",
        "nan": "stopped because the model gave NaN",
    }
    reasons = [ranked[0].finish_reason for ranked in results]
    for reason, cause in causes.items():
        if reason in reasons:
            print(f"decodax: {reasons.count(reason)} of {len(reasons)} outputs {cause}", file=sys.stderr)
    return int("nan" in reasons)


def _options(values: flags.FlagValues) -> dict[str, Any]:
    options = {name: _value(getattr(values, name)) for name in _SEARCH_FLAGS if values[name].present}
    options |= {
        name: values[name].value for name in ("do_sample", "output_metrics", "stop_strings") if values[name].present
    }
    for option in values.option:
        name, equals, value = option.partition("=")
        if not equals or name in (*values, *_NOT_OPTIONS):
            raise ValueError(
                f"--option takes NAME=VALUE for a search option that has no flag of its own, got {option!r}"
            )
        options[name] = _value(value)
    for name in ("output_metrics", "output_attentions"):
        if options.get(name) and values.format != "jsonl":
            raise ValueError(f"text output cannot show {name}; add --format=jsonl")
    return options | {"truncate": values.truncate}


def _stream(generator: Any, prompt: Any, decoder_prefix: str | None, options: dict[str, Any]) -> list[Any]:
    pieces = generator.stream(prompt, decoder_prefix=decoder_prefix, **options)
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
    return pieces.results


def _generate(model: str, texts: list[str], values: flags.FlagValues) -> int:
    if texts and values.input:
        raise ValueError("give either TEXT arguments or --input, not both")
    if values.output and (os.path.isdir(values.output) or not pathlib.Path(values.output).parent.is_dir()):
        raise ValueError(f"--output={values.output} is not a file in an existing folder")
    options, lines = _options(values), texts or _lines(values.input)
    # A blank line of a file gives a blank line, so that the output stays aligned with it.
    used = [index for index, line in enumerate(lines) if texts or line.strip()]
    prompts: list[Any] = [values.prefix + lines[index] for index in used]
    if values.chat:
        prompts = [[{"role": "user", "content": prompt}] for prompt in prompts]
    generator, forced = _load(model, values), [values.decoder_prefix] * len(used)
    single = len(lines) == len(used) == 1 and (generator.defaults | options).get("num_return_sequences") in (None, 1)
    try:
        if single and sys.stdout.isatty() and values.format == "text" and not values.output:
            return _report([_stream(generator, prompts[0], values.decoder_prefix, options)])
        results = generator.generate(prompts, decoder_prefixes=forced, slots=values.slots, **options)
    except ValueError as error:
        unit = "text" if texts else "line"
        message = re.sub(r"\binput (\d+)", lambda match: f"{unit} {used[int(match[1])] + 1}", str(error), count=1)
        raise ValueError(message.replace("truncate=True", "--truncate")) from error
    found, count = dict(zip(used, results, strict=True)), max(map(len, results), default=1)
    one_line = len(texts) != 1 or count > 1
    output = "".join(
        _format(line, found.get(index, []), values.format, one_line, count) for index, line in enumerate(lines)
    )
    if values.output:
        pathlib.Path(values.output).write_bytes(output.encode())
    else:
        sys.stdout.buffer.write(output.encode())
        sys.stdout.flush()
    return _report(results)


def run(arguments: Sequence[str]) -> int:
    """The exit status. A user's mistake gives one line, not a traceback."""
    values = _flags()
    try:
        _, *words = values(["decodax", *arguments])
        if values.help:
            print(USAGE, values.get_help(include_special_flags=False).partition(":\n")[2], sep="\n")
            return 0
        if len(words) < 2 or words[0] != "generate":
            raise ValueError(f"{USAGE.splitlines()[0]}; see --help")
        return _generate(words[1], words[2:], values)
    except flags.UnrecognizedFlagError as error:
        message = f"there is no flag --{error.flagname}; {suggestion(error.flagname, values)}"
    except (flags.Error, ValueError, OSError) as error:
        message = " ".join(str(error).split("\n"))
    print(f"decodax: {message}", file=sys.stderr)
    return 1


def main() -> None:
    try:
        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
