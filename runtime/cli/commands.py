"""What each command does. JAX is imported only once there is work for it."""

import collections
import contextlib
import glob
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import platformdirs
from absl.flags import FlagValues

from ...configs.extras import require
from ...configs.serialization import to_json
from .flags import search_options
from .printing import one_line, record, report
from .text_files import Output, check_output, name_of, read_items


def _keep_compiled_programs() -> None:
    import jax

    if jax.config.jax_compilation_cache_dir is None:  # pyright: ignore[reportAttributeAccessIssue]
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("decodax") / "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _load(model: str, values: FlagValues) -> Any:
    from ..generator import load

    _keep_compiled_programs()
    generator = load(model, dtype=values.dtype, revision=values.revision)
    if generator.tokenizer is None:
        raise ValueError(f"{model} has no tokenizer.json, so it cannot read text")
    return generator


def _check_output(path: str | None, values: FlagValues, *inputs: str | None) -> None:
    check_output(path, *inputs, *filter(None, (values.choices, values.json_schema)))


def _check_encoding(values: FlagValues) -> None:
    if values["encoding"].present and not (values.choices or values.json_schema):
        raise ValueError("--encoding is for files, and TEXT arguments are read as the terminal gives them")


def _prompt(item: Any, values: FlagValues) -> Any:
    if not isinstance(item, str):
        if values.prefix:
            raise ValueError("--prefix needs inputs that are texts, not token ids or conversations")
        if values.chat and not any(isinstance(part, dict) for part in item):
            raise ValueError("--chat needs inputs that are texts or conversations, not token ids")
        return item
    return [{"role": "user", "content": values.prefix + item}] if values.chat else values.prefix + item


@contextlib.contextmanager
def _in_its_terms(place: Callable[[int], str]) -> Iterator[None]:
    """Rewords the library's errors for the command line."""
    try:
        yield
    except ValueError as error:
        message = re.sub(r"\binput (\d+)", lambda match: place(int(match[1])), str(error), count=1)
        raise ValueError(message.replace("truncate=True", "--truncate")) from error


def _answers(
    generator: Any, items: Iterable[Any], from_file: bool, values: FlagValues, options: dict[str, Any]
) -> Iterator[tuple[Any, list[Any]]]:
    """Each item with its results. A file's blank line has none, so that the output stays aligned with it."""
    waiting: collections.deque[tuple[int, Any]] = collections.deque()
    answered = lines = read = 0

    def prompts() -> Iterator[Any]:
        nonlocal read
        for read, item in enumerate(items, 1):
            if item != "" or not from_file:
                waiting.append((read, item))
                yield _prompt(item, values)

    unit = f"{name_of(values.input)}, line" if from_file else "text"
    with _in_its_terms(lambda index: f"{unit} {waiting[index - answered][0]}"):
        for results in generator.generate_each(prompts(), slots=values.slots, **options):
            number, item = waiting.popleft()
            yield from itertools.repeat(("", []), number - 1 - lines)
            yield item, results
            answered, lines = answered + 1, number
    yield from itertools.repeat(("", []), read - lines)


def _stream(generator: Any, text: str, values: FlagValues, options: dict[str, Any]) -> int:
    with _in_its_terms(lambda _: "the text"):
        pieces = generator.stream(_prompt(text, values), **options)
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
    return report(collections.Counter([pieces.results[0].finish_reason]))


def generate(model: str, texts: list[str], values: FlagValues) -> int:
    if texts and any(values[name].present for name in ("input", "field")):
        raise ValueError("give either TEXT arguments or --input, not both")
    if texts:
        _check_encoding(values)
    values.output = None if values.output == "-" else values.output
    _check_output(values.output, values, *([] if texts else [values.input]))
    options, items = search_options(values), iter(texts or read_items(values.input, values.encoding, values.field))
    # A file that cannot be read is refused before the model loads.
    start = list(itertools.islice(items, 1))
    generator, reasons = _load(model, values), collections.Counter()
    count = (generator.defaults | options).get("num_return_sequences") or 1
    if len(texts) == count == 1 and sys.stdout.isatty() and values.format == "text" and not values.output:
        return _stream(generator, start[0], values, options)
    output = Output(values.output)
    try:
        with output:
            for item, results in _answers(generator, itertools.chain(start, items), not texts, values, options):
                output.write(record(item, results, values.format, count, escaped=len(texts) != 1 or count > 1))
                reasons.update(result.finish_reason for result in results[:1])
    except BaseException as error:
        if output.records or not isinstance(error, ValueError):
            error.add_note(f"the output answers the first {output.records} inputs")
        raise
    return report(reasons)


def evaluate(model: str, texts: list[str], values: FlagValues) -> int:
    if texts or not values.source or not values.reference or values.output == "-":
        raise ValueError("usage: decodax evaluate MODEL --source=FILE --reference=FILE [--output=FILE]")
    names = (f"hypotheses-{number}.txt".replace("-1.", ".") for number in itertools.count(1))
    paths = [values.output or next(name for name in names if not glob.glob(f"{name}*"))]
    paths.append(f"{paths[0]}.json")
    for path in paths:
        _check_output(path, values, values.source, *values.reference)
    sources = list(read_items(values.source, values.encoding, values.field))
    references = [list(read_items(path, values.encoding, values.reference_field)) for path in values.reference]
    for path, lines in zip(values.reference, references, strict=True):
        if len(lines) != len(sources):
            raise ValueError(f"{name_of(values.source)} has {len(sources)} lines, and {name_of(path)} has {len(lines)}")
    from ..evaluation.evaluator import Evaluator

    options, generator = search_options(values), _load(model, values)
    with _in_its_terms(lambda index: f"{name_of(values.source)}, line {index + 1}"):
        result = Evaluator(
            generator.tokenizer,
            [_prompt(source, values) if source != "" else None for source in sources],
            [row[0] if len(row) == 1 else list(row) for row in zip(*references, strict=True)],
            metrics=values.metrics,
            defaults=generator.defaults,
            tokenizer_config=generator.tokenizer_config,
            slots=values.slots,
            **options,
        )(generator.model)
    for name, value in result.items():
        print(f"{name}\t{round(value, 2)}\t{result.signatures.get(name, '')}".rstrip())
    given = {name: values[name].value for name in values if values[name].present}
    settings = {"model": model, "flags": given, "search": json.loads(to_json(result.config))}
    with Output(paths[0]) as hypotheses, Output(paths[1]) as summary:
        hypotheses.write("".join(map(one_line, result.hypotheses)))
        summary.write(json.dumps({"metrics": result, "signatures": result.signatures, **settings}, indent=2) + "\n")
    print(f"decodax: wrote {paths[0]} and {paths[1]}", file=sys.stderr)
    return report(collections.Counter(filter(None, result.finish_reasons)))


def inspect(model: str, texts: list[str], values: FlagValues) -> int:
    if len(texts) != 1 or not values.output:
        raise ValueError("usage: decodax inspect MODEL TEXT --output=FILE.png|FILE.svg")
    _check_output(values.output, values)
    _check_encoding(values)
    require("plots", "matplotlib")
    from ..tools import inspection

    options = search_options(values)
    with _in_its_terms(lambda _: "the text"):
        inspection.inspect(_load(model, values), [_prompt(texts[0], values)], path=values.output, **options)
    return 0


COMMANDS = {"generate": generate, "evaluate": evaluate, "inspect": inspect}
