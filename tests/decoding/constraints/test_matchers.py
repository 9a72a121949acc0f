import datetime
import enum
import itertools
import json
import re
from typing import Literal

import jax
import jsonschema
import numpy as np
import pydantic
import pytest
import scripted
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import EOS

import decodax

LETTERS = tiny.byte_tokenizer("ab", "ba", "true", '":', "é")
END = 299


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Person(pydantic.BaseModel, extra="forbid"):
    age: int = pydantic.Field(ge=0, le=120)
    born: datetime.date
    eyes: Colour


class Tree(pydantic.BaseModel, extra="forbid"):
    label: Literal["a", "b"]
    children: list["Tree"] = pydantic.Field(max_length=1)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SHORT = {"type": "string", "maxLength": 3}
SCHEMAS = [
    Person,
    Tree,
    record(anything={}),
    record(name=SHORT, ok={"type": "boolean"}, size={"enum": [1, 20]}),
    record(inner=record(x={"type": "null"})),
    record(**{'a"b': {"const": 1}}),
    record(a={"type": "boolean"}, b=SHORT) | {"required": ["b"]},
    {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 2},
    {"type": "object", "patternProperties": {"^x[0-9]$": {"type": "null"}}, "additionalProperties": False},
    {"const": {"pattern": "a"}},
    {"enum": ["a", 1, None, [2], {"b": 3}]},
    {"type": "string", "enum": ["a", 1]},
    {"type": "string", "pattern": r"^\d{3}$"},
    {"type": "string", "pattern": "^Ja$|^Nein$"},
    {"type": "string", "pattern": "^w.$"},
    {"type": "string", "pattern": "^a+$", "minLength": 2, "maxLength": 4},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"type": "string", "format": "date-time"},
    {"type": "integer", "minimum": -5, "exclusiveMaximum": 17},
    {"type": "integer", "multipleOf": 7, "minimum": 0, "maximum": 99},
    {"type": "number", "minimum": 0.5, "maximum": 1.5},
    {"type": ["boolean", "null"]},
    {"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 9}, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [SHORT, {"type": "boolean"}], "items": False, "minItems": 2},
    {"anyOf": [SHORT, {"type": "integer", "minimum": 0, "maximum": 9}]},
    {"oneOf": [SHORT, {"type": "boolean"}]},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]},
    {"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}]},
]


def beams(constraint, width, steps, eos=EOS):
    fields = {"max_new_tokens": steps, "eos_token_id": eos, "early_stopping": "never", "constraint": constraint}
    return decodax.BeamSearch(num_beams=width, num_return_sequences=width, **fields)


@pytest.mark.parametrize("pattern", ["a|ab", "^(ab)+a?$", "[ab]{2}é", "^ab$|^ba$"])
def test_a_pattern_allows_every_way_of_spelling_its_matches(pattern):
    ids = [LETTERS.token_to_id("a"), LETTERS.token_to_id("b"), 256, 257, 260]
    table = np.full((4, 261, 261), -np.inf, np.float32)
    table[:, :, [EOS, *ids]] = -np.log(6)
    rows = [list(row) for size in range(1, 5) for row in itertools.product(ids, repeat=size)]
    expected = [[*row, EOS][:4] for row in rows if re.fullmatch(pattern, LETTERS.decode(row))]
    hyps = scripted.searched(table, beams(decodax.Regex(pattern), 64, 4), tokenizer=LETTERS)
    assert sorted(filter(None, scripted.sequences(hyps))) == sorted(expected)


@pytest.mark.parametrize("tokenizer", [tiny.pieces, tiny.byte_level, tiny.metaspace])
@pytest.mark.parametrize("prefix", [None, "the"])
def test_the_results_text_matches_at_the_start_of_a_text_and_within_one(tokenizer, prefix):
    generator = decodax.Generator(tiny.model(tiny.WIDE_SEQ2SEQ), tokenizer())
    config = beams(decodax.Regex("^Ja$|^Nein$"), 16, 8, eos=287)
    results = generator.generate("the", config, decoder_prefixes=[prefix])[0]
    assert {result.text for result in results if result.tokens} == {"Ja", "Nein"}


@pytest.mark.parametrize("constraint", [decodax.Regex("the \\."), decodax.Choices(["the ."])])
def test_the_tokenizers_clean_up_of_spaces_leaves_a_constrained_text_alone(constraint):
    model = tiny.model(tiny.WIDE_SEQ2SEQ)
    options = {"constraint": constraint, "eos_token_id": 1, "max_new_tokens": 8}
    generator = decodax.Generator(model, tiny.metaspace())
    assert generator.generate("the", **options)[0][0].text == "".join(generator.stream("the", **options)) == "the ."
    assert decodax.Evaluator(tiny.metaspace(), ["the"], ["the ."], **options)(model).hypotheses == ["the ."]


def _draw(schema, seed):
    """The outputs that finish, from a model that likes to close what it has opened."""
    table = np.zeros((1, 300, 300), np.float32)
    table[:, :, [END, *LETTERS.encode('"]}').ids]] = 4
    config = decodax.Sampling(constraint=schema, num_return_sequences=16, eos_token_id=END, max_new_tokens=96)
    hyps = scripted.searched(table, config, tokenizer=LETTERS, key=jax.random.key(seed))
    outputs = zip(scripted.sequences(hyps), hyps.finish_reason[0], strict=True)
    return [LETTERS.decode(tokens[:-1]) for tokens, reason in outputs if reason == "eos"]


@pytest.mark.parametrize("schema", SCHEMAS)
@settings(max_examples=2)
@given(seed=st.integers(0, 999))
def test_every_finished_output_is_valid_under_its_schema(schema, seed):
    constraint = decodax.JsonSchema(schema)
    texts = _draw(constraint, seed)
    assert texts
    for text in texts:
        jsonschema.validate(json.loads(text), json.loads(constraint.schema))


@pytest.mark.parametrize(
    ("schema", "text", "allowed"),
    [
        (record(a={}), "null", False),
        (record(a={}), '{"a":true', False),
        (record(a={}), '{"a": true}', True),
        ({"type": "string", "pattern": r"^\d{3}$"}, '"٣٤٥"', False),
        ({"type": "string", "pattern": r"^\w$"}, '"é"', False),
        ({"type": "string", "pattern": "^Ja$|^Nein$"}, '"Nein"', True),
        ({"const": {"pattern": "a"}}, '{"pattern":"a"}', True),
        ({"properties": {"a": {"type": "integer"}}}, r'{"a":1,"\u0061":"x"}', False),
        ({"properties": {"a": {}}}, '{"a":1,"b":2}', False),
        ({"properties": {"a": {}}, "additionalProperties": True}, '{"a":1,"b":2}', True),
        ({"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, '{"a":1,"b":2}', True),
        ({"const": {"properties": {"a": 1}}}, '{"properties":{"a":1}}', True),
        ({"const": "a\x01b"}, '"ab"', False),
        ({"const": "a\x01b"}, r'"a\u0001b"', True),
        (Person, '{"age":120,"born":"2020-02-28","eyes":"red"}', True),
        (Person, '{"age":121,"born":"2020-02-28","eyes":"red"}', False),
        (Person, '{"age":12,"born":"2020-13-28","eyes":"red"}', False),
        (Tree, '{"label":"a","children":[{"label":"b","children":[]}]}', True),
    ],
)
def test_a_schema_allows_just_what_it_says(schema, text, allowed):
    table = np.full((64, 1, 300), -np.inf, np.float32)
    for step, token in enumerate([*LETTERS.encode(text).ids, END]):
        table[step, 0, token] = 0
    config = decodax.Greedy(constraint=decodax.JsonSchema(schema), eos_token_id=END, max_new_tokens=64)
    assert scripted.searched(table, config, tokenizer=LETTERS).finish_reason[0, 0] == ("eos" if allowed else "dead_end")


@pytest.mark.parametrize("kind", [decodax.Greedy, decodax.BeamSearch])
def test_under_jit_each_row_has_its_own_pattern_and_one_that_is_cut_short_is_a_dead_end(kind):
    patterns = ["é{3}", "é{9}", "é+"]
    configs = tuple(kind(constraint=decodax.Regex(one), eos_token_id=END, max_new_tokens=4) for one in patterns)
    table = np.full((4, 300, 300), -np.inf, np.float32)
    table[:, :, [260, END]] = np.log([0.999, 0.001])
    hyps = scripted.search(table, configs, [[0]] * 3, tokenizer=LETTERS)
    assert hyps.finish_reason[:, 0].tolist() == ["eos", "dead_end", "length"]
    assert hyps.tokens[:, 0].tolist() == [[260, 260, 260, END], [260] * 4, [260] * 4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: decodax.JsonSchema({"type": "array", "uniqueItems": True}), "cannot be enforced.*uniqueItems"),
        (lambda: decodax.JsonSchema({"not": {"const": 1}, "x-guidance": {"lenient": True}}), "cannot be enforced.*not"),
        (lambda: decodax.JsonSchema({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "cannot be enforced.*oneOf"),
        (lambda: decodax.JsonSchema({"type": "string", "format": "colour"}), "format: colour"),
        (lambda: decodax.JsonSchema({"type": "object", "minProperties": 2}), "minProperties"),
        (lambda: decodax.JsonSchema({"enum": [{"id": 2**53 + 1}]}), "beyond 2"),
        (lambda: decodax.JsonSchema(record(id={"type": "integer", "minimum": 10**18})), "beyond 2"),
        (lambda: decodax.JsonSchema("[1]"), "not a JSON schema"),
        (lambda: decodax.Regex("(w5"), "cannot be enforced.*unclosed group"),
        (lambda: decodax.Regex(r"\bw5"), "cannot be enforced"),
    ],
)
def test_what_cannot_be_enforced_is_refused_in_one_line(make, message):
    with pytest.raises(ValueError, match=message) as error:
        decodax.Generator(tiny.model(), tiny.tokenizer()).generate("w5", constraint=make(), eos_token_id=EOS)
    assert "\n" not in str(error.value)
