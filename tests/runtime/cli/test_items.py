import functools
import gzip
import json

import pytest

from decodax.runtime.cli.items import ItemFile, read_items
from decodax.runtime.text.limits import LONGEST_TEXT

TEXTS = ['Grüße, "Welt"', "two\nlines"]
RECORDS = [{"id": index, "src": text} for index, text in enumerate(TEXTS)]
FILES = {
    "lines.json": "".join(json.dumps(record) + "\n" for record in RECORDS),
    "array.json": json.dumps(RECORDS),
    "indented.JSON": "\n" + json.dumps(RECORDS, indent=2),
    "commas.csv": 'id,src\r\n0,"Grüße, ""Welt"""\r\n1,"two\nlines"\r\n',
    "semicolons.csv": ';\nid; src\n0;"Grüße, ""Welt"""\n1;"two\nlines"',
    "tabs.tsv": 'id\tsrc\n0\tGrüße, "Welt"\n1\t"two\nlines"\n',
}

# With the time in it, the bytes would give a test another name in each worker.
compress = functools.partial(gzip.compress, mtime=0)


@pytest.fixture
def read(tmp_path):
    def read(name, data, field=None, encoding="utf-8"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return [item.value for item in read_items(ItemFile(path=str(tmp_path / name), encoding=encoding, field=field))]

    return read


@pytest.mark.parametrize("name", FILES)
def test_a_structured_file_gives_its_field_gzipped_or_not(read, name):
    assert read(name, FILES[name], "src") == TEXTS
    assert read(f"{name}.gz", compress(FILES[name].encode("utf-8-sig")), "src") == TEXTS


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("field", [None, "source"])
def test_a_structured_file_without_the_right_field_lists_its_own(read, name, field):
    with pytest.raises(ValueError, match="'id', 'src'; choose one with --field"):
        read(name, FILES[name], field)


@pytest.mark.parametrize(
    ("data", "expected"),
    [('["a", "", "b"]', ["a", None, "b"]), ("[5, 6]\n\n[7]\n", [[5, 6], None, [7]]), ("[[5, 6]]", [[5, 6]]), ("", [])],
)
def test_json_that_holds_no_objects_needs_no_field(read, data, expected):
    assert read("in.json", data) == expected


def test_an_array_on_one_line_and_a_cell_may_be_long(read):
    text = "x" * LONGEST_TEXT
    assert read("in.json", json.dumps([text, text])) == [text, text]
    assert read("in.csv", f"src\n{text}\n", "src") == [text]


def test_blank_rows_and_cells_are_blank_items(read):
    assert read("in.csv", "id,src\n0,\n\n,\n1,a\n", "src") == [None, None, None, "a"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("in.csv", "id,src\n0,a\n1,b, c\n", "line 3 has 3 cells, and the header has 2"),
        ("in.tsv", "id\tsrc\nb\n", "line 2 has 1 cells"),
        ("in.csv", 'id,src\n0,"a\n1,b\n', "line 2 starts a row that cannot be read"),
        ("in.csv", "src,src\na,b\n", "2 columns named 'src'"),
        ("in.json", '[\n{"src": "a"},\n{src}\n]', "line 3 is not JSON"),
        ("in.json", '[{"src": "a"}, null]', "item 2 is null"),
        ("in.txt.gz", b"plain", "is not gzip data"),
        ("in.txt.gz", compress(b'"a"\n' * 99)[:-9], "is damaged"),
        ("in.zip", b"PK\x03\x04\0\0", "unpack it"),
    ],
)
def test_a_malformed_file_is_refused_with_its_place_and_cause(read, name, data, message):
    with pytest.raises(ValueError, match=message):
        read(name, data, "src")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "gb18030"])
def test_a_byte_order_mark_is_no_part_of_a_text(read, encoding):
    assert read("in.txt", "\ufeffa\n\ufeffb\n".encode(encoding), encoding=encoding) == ["a", "b"]


@pytest.mark.parametrize("encoding", ["hex", "rot13", "zlib", "klingon"])
def test_a_codec_that_is_not_for_text_is_named(read, encoding):
    with pytest.raises(ValueError, match=f"--encoding={encoding} is not a text encoding"):
        read("in.txt", "61\n", encoding=encoding)


@pytest.mark.parametrize(("name", "line"), [("in.txt", "a"), ("in.json", '{"src": "a"}'), ("in.csv", "src")])
def test_the_first_item_comes_before_the_rest_of_a_file_is_read(tmp_path, name, line):
    (tmp_path / name).write_bytes(f"{line}\n".encode() * 3 + b"\xff")
    items = read_items(ItemFile(path=str(tmp_path / name), encoding="utf-8", field=None if line == "a" else "src"))
    assert next(items).value in ("a", "src")
    with pytest.raises(ValueError, match="line 4 is not utf-8"):
        list(items)
