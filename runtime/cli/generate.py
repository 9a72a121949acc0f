"""`decodax generate`: answers TEXT arguments, a file or standard input."""

import collections
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from absl.flags import FlagValues

from .items import Item, ItemFile, read_items
from .loading import load_generator
from .options import check_encoding_has_a_file, constraint_files, search_options
from .output import Output, check_output
from .printing import record, report
from .prompts import naming_bad_inputs, prompt_of
from .resume import Progress, skip_answered


class _Answer(NamedTuple):
    input: Any
    results: list[Any]


class _Waiting(NamedTuple):
    """An item that the generator has read but not answered, and how many blank lines came just before it."""

    item: Item
    blanks_before: int


def _answers(generator: Any, items: Iterable[Item], values: FlagValues, options: dict[str, Any]) -> Iterator[_Answer]:
    """Each item's answer. That of a blank line has no results, so that the output stays aligned with the file."""
    waiting: collections.deque[_Waiting] = collections.deque()
    blank = _Answer("", [])
    blanks = 0
    answered = options["first_index"]

    def prompts() -> Iterator[Any]:
        nonlocal blanks
        for item in items:
            if item.value is None:
                blanks += 1
                continue
            waiting.append(_Waiting(item, blanks))
            blanks = 0
            yield prompt_of(item, values)

    with naming_bad_inputs(lambda index: waiting[index - answered].item.place):
        for results in generator.generate_each(prompts(), slots=values.slots, **options):
            oldest = waiting.popleft()
            answered += 1
            yield from itertools.repeat(blank, oldest.blanks_before)
            yield _Answer(oldest.item.value, results)
    yield from itertools.repeat(blank, blanks)


def _stream(generator: Any, text: str, values: FlagValues, options: dict[str, Any]) -> int:
    item = Item(text, "the text")
    with naming_bad_inputs(lambda _: item.place):
        pieces = generator.stream(prompt_of(item, values), **options)
    with Output(None) as output:
        for piece in pieces:
            output.write(piece)
        output.write("\n")
    return report(collections.Counter([pieces.results[0].finish_reason]))


def _write(answers: Iterable[_Answer], output: Output, form: str, count: int, escaped: bool) -> int:
    """Writes each answer as it comes, and returns the exit status. An error is told how many were written."""
    reasons: collections.Counter[str] = collections.Counter()
    try:
        with output:
            for answer in answers:
                output.write(record(answer.input, answer.results, form, count, escaped))
                if answer.results:
                    reasons[answer.results[0].finish_reason] += 1
    except BaseException as error:
        if output.records or not isinstance(error, ValueError):
            error.add_note(f"the output answers the first {output.records} inputs")
        raise
    return report(reasons)


def _items(texts: list[str], values: FlagValues) -> Iterable[Item]:
    if texts:
        return [Item(text, f"text {number}") for number, text in enumerate(texts, 1)]
    items = read_items(ItemFile(path=values.input, encoding=values.encoding, field=values.field))
    # Reading one now refuses a file that cannot be read before the model loads.
    first = list(itertools.islice(items, 1))
    return itertools.chain(first, items)


def generate(model: str, texts: list[str], values: FlagValues) -> int:
    path = None if values.output == "-" else values.output
    if values.resume and (texts or not path):
        raise ValueError("--resume continues --output from a file or standard input")
    if texts:
        if values["input"].present or values["field"].present:
            raise ValueError("give either TEXT arguments or --input, not both")
        check_encoding_has_a_file(values)
        check_output(path, *constraint_files(values))
    else:
        check_output(path, values.input, *constraint_files(values))
    options = search_options(values)
    items = _items(texts, values)
    generator = load_generator(model, values)
    count = (generator.defaults | options).get("num_return_sequences") or 1
    is_one_result = len(texts) == 1 and count == 1
    if is_one_result and values.format == "text" and not path and sys.stdout.isatty():
        return _stream(generator, texts[0], values, options)
    kept = Progress()
    if values.resume and path:
        kept, items = skip_answered(path, iter(items), values.format, count)
    answers = _answers(generator, items, values, options | {"first_index": kept.prompts})
    return _write(answers, Output(path, kept), values.format, count, escaped=not is_one_result)
