"""`decodax evaluate`: scores a model's outputs for a file against references."""

import collections
import glob
import itertools
import json
from typing import Any, NamedTuple

from absl.flags import FlagValues

from ...configs.serialization import to_json
from ..evaluation.metrics import check_metrics
from .items import Item, ItemFile, read_items
from .loading import load_generator
from .options import constraint_files, search_options
from .output import Output, check_output
from .printing import one_line, report
from .prompts import naming_bad_inputs, prompt_of
from .terminal import tell
from .text_files import is_same_file


class _Examples(NamedTuple):
    """Each source's references are one value, or a list with one from each file."""

    sources: list[Item]
    references: list[Any]


def _unused_output_name() -> str:
    numbered = (f"hypotheses-{number}.txt" for number in itertools.count(2))
    return next(name for name in itertools.chain(["hypotheses.txt"], numbered) if not glob.glob(f"{name}*"))


def _check_reference_field(source: ItemFile, reference: ItemFile) -> None:
    """Raises if, for want of --reference_field, the references would be the sources or their whole records."""
    if source.field_in_force is None or reference.field is not None:
        return
    has_own_field = reference.field_in_force not in (None, source.field_in_force)
    if not has_own_field and is_same_file(source.path or "-", reference.path or "-"):
        raise ValueError(
            f"{source.name} gives the sources from its field {source.field_in_force!r}; "
            "name the field of the references with --reference_field"
        )


def _length_without_last_blanks(items: list[Item]) -> int:
    return max((number for number, item in enumerate(items, 1) if item.value is not None), default=0)


def _read_examples(values: FlagValues) -> _Examples:
    """The files' examples. Blank lines after the last example of every file are not examples."""
    source = ItemFile(path=values.source, encoding=values.encoding, field=values.field)
    sources = list(read_items(source))
    columns = []
    for path in values.reference:
        way_out = "choose one with --reference_field"
        reference = ItemFile(path=path, encoding=values.encoding, field=values.reference_field, way_out=way_out)
        _check_reference_field(source, reference)
        column = list(read_items(reference))
        if _length_without_last_blanks(column) > len(sources) or _length_without_last_blanks(sources) > len(column):
            raise ValueError(f"{source.name} has {len(sources)} lines, and {reference.name} has {len(column)}")
        columns.append(column)
    count = max(_length_without_last_blanks(items) for items in (sources, *columns))
    references = []
    for index in range(count):
        row = [_reference_at(column, index) for column in columns]
        references.append(row[0] if len(row) == 1 else row)
    return _Examples(sources[:count], references)


def _reference_at(column: list[Item], index: int) -> Any:
    is_blank = index >= len(column) or column[index].value is None
    return "" if is_blank else column[index].value


def _summary(model: str, result: Any, values: FlagValues) -> str:
    document = {
        "metrics": result,
        "signatures": result.signatures,
        "model": model,
        "flags": {name: values[name].value for name in values if values[name].present},
        "search": json.loads(to_json(result.config)),
    }
    return json.dumps(document, indent=2) + "\n"


def evaluate(model: str, texts: list[str], values: FlagValues) -> int:
    if texts or not values.source or not values.reference or values.output == "-":
        raise ValueError("usage: decodax evaluate MODEL --source=FILE --reference=FILE [--output=FILE]")
    check_metrics(values.metrics, values.bleu_tokenizer)
    hypotheses_path = values.output or _unused_output_name()
    summary_path = f"{hypotheses_path}.json"
    for path in (hypotheses_path, summary_path):
        check_output(path, values.source, *values.reference, *constraint_files(values))
    examples = _read_examples(values)
    prompts = [None if source.value is None else prompt_of(source, values) for source in examples.sources]
    options = search_options(values)
    generator = load_generator(model, values)
    from ..evaluation.evaluator import Evaluator

    with naming_bad_inputs(lambda index: examples.sources[index].place):
        evaluator = Evaluator(
            generator.tokenizer,
            prompts,
            examples.references,
            metrics=values.metrics,
            bleu_tokenizer=values.bleu_tokenizer,
            defaults=generator.defaults,
            tokenizer_config=generator.tokenizer_config,
            slots=values.slots,
            **options,
        )
        result = evaluator(generator.decoding_model)
    for name, value in result.items():
        print(f"{name}\t{round(value, 2)}\t{result.signatures.get(name, '')}".rstrip())
    with Output(hypotheses_path) as hypotheses, Output(summary_path) as summary:
        hypotheses.write("".join(one_line(text) for text in result.hypotheses))
        summary.write(_summary(model, result, values))
    tell(f"wrote {hypotheses_path} and {summary_path}")
    return report(collections.Counter(reason for reason in result.finish_reasons if reason))
