"""What the commands pass to the library, and what they do with its answers. The model is a stand-in."""

import json
import os
import pathlib
import pty
import sys
import tty
import types

import pytest

import decodax
from decodax.runtime import generator as generator_module
from decodax.runtime.cli import loading
from decodax.runtime.cli import main as cli
from decodax.runtime.evaluation import evaluator as evaluator_module


class Pieces(list):
    results = (types.SimpleNamespace(finish_reason="eos"),)


class Echo:
    """Answers each text with itself, and remembers the last call."""

    has_tokenizer = True
    tokenizer = tokenizer_config = decoding_model = None

    def __init__(self):
        self.defaults = {}
        self.inputs = []

    def generate_each(self, inputs, **options):
        self.options = options
        for item in inputs:
            self.inputs.append(item)
            yield [decodax.Result(text=str(item), tokens=[], score=0, token_log_probs=[], finish_reason="eos")]

    def stream(self, item, **options):
        return Pieces(item)

    def evaluator(self, tokenizer, sources, references, **options):
        self.inputs, self.references, self.options = sources, references, options
        result = evaluator_module.Evaluation()
        vars(result).update(signatures={}, hypotheses=[], finish_reasons=[], config=decodax.Greedy())
        return lambda model: result


@pytest.fixture
def echo(monkeypatch, tmp_path):
    echo = Echo()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loading, "keep_compiled_programs", lambda: None)
    monkeypatch.setattr(generator_module, "load", lambda *_, **__: echo)
    monkeypatch.setattr(evaluator_module, "Evaluator", echo.evaluator)
    return echo


def generate(*arguments):
    return cli.run(["generate", "model", *arguments])


def evaluate(*arguments):
    return cli.run(["evaluate", "model", *arguments])


def write(name, text):
    pathlib.Path(name).write_text(text, encoding="utf-8")


def test_a_system_message_goes_before_a_text_or_a_conversation(echo):
    user = {"role": "user", "content": "hi"}
    write("in.jsonl", f'"hi"\n{json.dumps([user])}\n')
    assert generate("--input=in.jsonl", "--system=Be brief.") == 0
    assert echo.inputs == [[{"role": "system", "content": "Be brief."}, user]] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [('[{"role": "system", "content": "a"}]', " already has a system message"), ("[5, 6]", ": --system needs inputs")],
)
def test_a_system_message_is_refused_where_it_has_no_place(echo, capsys, line, message):
    write("in.jsonl", f'"hi"\n{line}\n')
    assert generate("--input=in.jsonl", "--system=b") == 2
    assert f"in.jsonl, line 2{message}" in capsys.readouterr().err


TOOLS = [{"name": "None", "description": "Says True = 1"}]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {}),
        (["--noadd_special_tokens"], {"add_special_tokens": False}),
        (
            ["--add_special_tokens", "--skip_special_tokens=false"],
            {"add_special_tokens": True, "skip_special_tokens": False},
        ),
        (["--option", f"tools={json.dumps(TOOLS)}"], {"tools": TOOLS}),
        (['--option=chat_template_kwargs={"Think": false}'], {"chat_template_kwargs": {"Think": False}}),
    ],
)
def test_text_options_are_passed_on_only_when_given(echo, flags, expected):
    names = {"add_special_tokens", "skip_special_tokens", "tools", "chat_template_kwargs"}
    write("in.txt", "hi\n")
    for command, files in [(generate, ["hi"]), (evaluate, ["--source=in.txt", "--reference=in.txt"])]:
        assert command(*files, *flags) == 0
        assert {name: value for name, value in echo.options.items() if name in names} == expected


@pytest.mark.parametrize("option", ['chat_template_kwargs={"Think": False}', "tools=[{name: f}]"])
def test_a_template_option_that_is_not_json_is_refused(echo, capsys, option):
    assert generate("hi", "--option", option) == 2
    assert "takes JSON" in capsys.readouterr().err


def test_choices_may_be_a_json_array(echo):
    write("choices.json", '["yes", "no"]')
    assert generate("hi", "--choices=choices.json") == 0
    assert echo.options["constraint"] == decodax.Choices(("yes", "no"))


@pytest.mark.parametrize(
    ("name", "data", "flags"),
    [
        ("p.json", '{"src": "a", "ref": "b"}\n', ["--field=src"]),
        ("p.txt", '{"src": "a", "ref": "b"}\n', ["--field=src"]),
        ("p.csv", "src,ref\na,b\n", ["--field=src"]),
        ("p.jsonl", '{"text": "a", "ref": "b"}\n', []),
    ],
)
def test_one_file_for_sources_and_references_needs_the_references_field(echo, capsys, name, data, flags):
    write(name, data)
    flags = [f"--source={name}", f"--reference=./{name}", *flags]
    assert evaluate(*flags) == 2
    assert "--reference_field" in capsys.readouterr().err
    assert evaluate(*flags, "--reference_field=ref") == 0
    assert (echo.inputs, echo.references) == (["a"], ["b"])


def test_structured_references_in_another_file_need_their_field_too(echo, capsys):
    write("source.txt", "a\n")
    write("references.json", '[{"ref": "b"}]')
    assert evaluate("--source=source.txt", "--reference=references.json") == 2
    assert "'ref'; choose one with --reference_field" in capsys.readouterr().err


@pytest.mark.parametrize(("after_sources", "after_references"), [("", "\n"), ("\n \n", ""), ("\n", "\n")])
def test_blank_lines_after_the_last_example_are_not_examples(echo, after_sources, after_references):
    write("source", f"a\n\nb\n{after_sources}")
    write("reference", f"c\nd\ne\n{after_references}")
    assert evaluate("--source=source", "--reference=reference") == 0
    assert (echo.inputs, echo.references) == (["a", None, "b"], ["c", "d", "e"])


def test_bleus_tokeniser_is_passed_on_or_refused(echo, capsys):
    write("in.txt", "a\n")
    files = ["--source=in.txt", "--reference=in.txt"]
    assert evaluate(*files, "--bleu_tokenizer=char") == 0
    assert echo.options["bleu_tokenizer"] == "char"
    assert evaluate(*files, "--bleu_tokenizer=char", "--metrics=chrf") == 2
    assert "needs 'bleu' among the metrics" in capsys.readouterr().err
    assert evaluate(*files, "--bleu_tokenizer=flores200") == 2
    assert "is not available" in capsys.readouterr().err
    assert generate("a", "--bleu_tokenizer=char") == 2


def test_an_output_named_as_gzip_is_refused(echo, capsys):
    assert generate("a", "--output=out.txt.gz") == 2
    assert "would not be compressed" in capsys.readouterr().err


@pytest.fixture
def on_terminal(echo, monkeypatch):
    """Runs `generate` with both streams on a terminal, whose path replaces {tty}, and returns what that got."""

    def run(*arguments):
        screen, device = pty.openpty()
        tty.setraw(device)
        with open(device, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", terminal)
            patch.setattr(sys, "stderr", terminal)
            generate(*(argument.replace("{tty}", os.ttyname(device)) for argument in arguments))
            print(end="END", flush=True)
            shown = b""
            while not shown.endswith(b"END"):
                shown += os.read(screen, 4096)
        os.close(screen)
        return shown.removesuffix(b"END").decode()

    return run


CONTROLS = {"\x1b]0;x\x07": r"\u001b]0;x\u0007", "\x9b2J\x7f\x08": r"\u009b2J\u007f\u0008"}


@pytest.mark.parametrize("text", CONTROLS)
def test_a_terminal_gets_control_characters_escaped(on_terminal, text):
    escaped = CONTROLS[text]
    assert on_terminal(f"{text}\n\té") == f"{escaped}\n\té\n"
    assert on_terminal(text, "b") == f"{escaped}\nb\n"
    assert on_terminal(text, "--output={tty}") == f"{escaped}\n"
    line = on_terminal(text, "--format=jsonl")
    assert line.removesuffix("\n").isprintable()
    assert json.loads(line)["results"][0]["text"] == text
    assert on_terminal("a", f"--output=missing/{text}").startswith(f"decodax: --output=missing/{escaped} is not")


@pytest.mark.parametrize("text", CONTROLS)
def test_files_and_pipes_get_control_characters_as_they_are(on_terminal, capsys, text):
    assert on_terminal(text, "--output=out.txt") == ""
    assert pathlib.Path("out.txt").read_text(encoding="utf-8") == f"{text}\n"
    assert generate(text, "b") == 0
    assert capsys.readouterr().out == f"{text}\nb\n"
