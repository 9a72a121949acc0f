"""The inputs or references in a file of lines, JSON Lines, JSON, CSV or TSV."""

import csv
import dataclasses
import itertools
import json
import pathlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

from ..text.limits import LONGEST_TEXT
from .text_files import name_of, read_lines

_JSON_LINES = (".jsonl", ".ndjson")
# Where the decimal mark is a comma, spreadsheets write CSV with semicolons.
_DELIMITERS = {".csv": ",;\t", ".tsv": "\t"}


class Item(NamedTuple):
    """A text, token ids or a conversation, and where a message should say it is. A blank line's value is None."""

    value: Any
    place: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class ItemFile:
    """A file to read items from. Its name gives its format.

    Attributes:
        path: None or "-" is standard input.
        field: The key or column to read. With one, a file of no known format is JSON Lines.
        way_out: What a message advises when the field is missing.
    """

    path: str | None
    encoding: str
    field: str | None = None
    way_out: str = "choose one with --field"

    @property
    def name(self) -> str:
        return name_of(self.path)

    @property
    def suffix(self) -> str:
        return pathlib.PurePath(self.name.lower().removesuffix(".gz")).suffix

    @property
    def field_in_force(self) -> str | None:
        return "text" if self.field is None and self.suffix in _JSON_LINES else self.field


def read_items(file: ItemFile) -> Iterator[Item]:
    """A file's items, in order. Only a JSON array is held in memory whole."""
    if file.suffix in _DELIMITERS:
        return _read_table(file)
    if file.suffix == ".json":
        return _read_json(file)
    lines = read_lines(file.path, file.encoding)
    if file.field_in_force is not None:
        return _read_json_lines(file, lines)
    return (Item(_unless_blank(line), f"{file.name}, line {number}") for number, line in enumerate(lines, 1))


def _unless_blank(text: str) -> str | None:
    return text if text.strip() else None


def _ask_for_field(file: ItemFile, place: str, names: Iterable[str]) -> NoReturn:
    listed = ", ".join(map(repr, names)) or "none"
    if file.field_in_force is None:
        raise ValueError(f"{place} has the fields {listed:.400}; {file.way_out}")
    raise ValueError(
        f"{place} has no text in the field {file.field_in_force!r}; its fields are {listed:.400}; {file.way_out}"
    )


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{name}, line {first_line + error.lineno - 1} is not JSON: {error.msg}") from None
    except RecursionError:
        raise ValueError(f"{name}, line {first_line} is not JSON that can be read: it is nested too deeply") from None


def _json_item(file: ItemFile, record: Any, place: str) -> Item:
    value = record.get(file.field_in_force) if isinstance(record, dict) else record
    if isinstance(value, str | list):
        return Item(None if value == "" else value, place)
    if isinstance(record, dict):
        _ask_for_field(file, place, record)
    raise ValueError(f"{place} is {json.dumps(record)}, which is not a text, a list or an object")


def _read_json_lines(file: ItemFile, lines: Iterable[str]) -> Iterator[Item]:
    for number, line in enumerate(lines, 1):
        place = f"{file.name}, line {number}"
        if line.strip():
            yield _json_item(file, _parse(line, file.name, number), place)
        else:
            yield Item(None, place)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _read_json(file: ItemFile) -> Iterator[Item]:
    """A file named .json is JSON Lines if its first line is a whole value and another follows, or else one value."""
    # An array may be on one line, however many texts it holds.
    lines = read_lines(file.path, file.encoding, longest=None)
    start = []
    filled = []
    for line in lines:
        start.append(line)
        if line.strip():
            filled.append(line)
        if len(filled) == 2:
            break
    whole = itertools.chain(start, lines)
    if not filled or (len(filled) == 2 and _is_json(filled[0])):
        yield from _read_json_lines(file, whole)
        return
    document = _parse("\n".join(whole), file.name, first_line=1)
    records = document if isinstance(document, list) else [document]
    for number, record in enumerate(records, 1):
        yield _json_item(file, record, f"{file.name}, item {number}")


def _delimiter(file: ItemFile, header: str) -> str:
    """The delimiter under which the header has the wanted column or, failing that, the most columns."""

    def fitness(delimiter: str) -> tuple[bool, int]:
        names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter))]
        return file.field in names, len(names)

    return max(_DELIMITERS[file.suffix], key=fitness)


def _read_rows(file: ItemFile) -> Iterator[Item]:
    """A table's rows as lists of cells, from its header on."""
    csv.field_size_limit(LONGEST_TEXT)
    lines = read_lines(file.path, file.encoding)
    for skipped, header in enumerate(lines):  # noqa: B007 (both are used after the loop)
        if header.strip(_DELIMITERS[file.suffix] + " "):
            break
    else:
        return
    ended = (f"{line}\n" for line in itertools.chain([header], lines))
    reader = csv.reader(ended, delimiter=_delimiter(file, header), strict=True)
    while True:
        place = f"{file.name}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ValueError(
                f"{place} starts a row that cannot be read ({error}); "
                "put a cell that holds a quotation mark in quotation marks, and double its own"
            ) from None
        if cells is None:
            return
        yield Item(cells, place)


def _read_table(file: ItemFile) -> Iterator[Item]:
    rows = _read_rows(file)
    header = next(rows, None)
    if header is None:
        return
    names = [name.strip() for name in header.value]
    if file.field is None or file.field not in names:
        listed = ", ".join(map(repr, names))
        raise ValueError(
            f"{header.place} names the columns {listed:.400}; {file.way_out}, "
            "or if that line is not the header, put the header first"
        )
    if names.count(file.field) > 1:
        raise ValueError(f"{header.place} has {names.count(file.field)} columns named {file.field!r}; rename the rest")
    column = names.index(file.field)
    for cells, place in rows:
        if not "".join(cells).strip():
            yield Item(None, place)
        elif len(cells) != len(names):
            raise ValueError(
                f"{place} has {len(cells)} cells, and the header has {len(names)}; "
                "give each row every cell, and put those that hold the delimiter in quotation marks"
            )
        else:
            yield Item(_unless_blank(cells[column]), place)
