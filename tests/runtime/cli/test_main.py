import errno
import io
import json
import os
import pathlib
import subprocess
import sys

import pytest
import tiny

import decodax
from decodax.runtime.cli import loading, output
from decodax.runtime.cli import main as cli
from decodax.runtime.text.limits import LONGEST_TEXT

TEXTS = ["w5 w6", "w7"]


@pytest.fixture(scope="module")
def generator():
    config = {"chat_template": "w3 {{ messages[0].content }} w4"}
    model = tiny.model(tiny.DECODER.override(max_positions=16))
    return decodax.Generator(model, tiny.tokenizer(), defaults={"max_new_tokens": 4}, tokenizer_config=config)


@pytest.fixture(scope="module")
def folder(generator, tmp_path_factory):
    generator.save(path := tmp_path_factory.mktemp("model"))
    return str(path)


@pytest.fixture
def run(folder, capsys, monkeypatch):
    monkeypatch.setattr(loading, "keep_compiled_programs", lambda: None)
    return lambda *arguments, command="generate": (cli.run([command, folder, *arguments]), *capsys.readouterr())


def lines(results):
    return "".join(f"{result.text}\n" for ranked in results for result in ranked)


def test_flags_are_generates_options(run, generator):
    status, out, err = run(
        *TEXTS, "--num_beams=3", "--num_return_sequences", "2", "--early_stopping=never", "--prefix=w9 "
    )
    expected = generator.generate(
        [f"w9 {text}" for text in TEXTS], num_beams=3, num_return_sequences=2, early_stopping="never"
    )
    assert (status, out) == (0, lines(expected))
    assert "2 of 2 outputs reached the length limit" in err


@pytest.mark.parametrize("data", [b"w5 w6\n\nw7\n", b"\xef\xbb\xbfw5 w6\r\n \r\nw7", b"w5 w6\r\rw7\r"])
def test_a_file_or_standard_input_gives_one_line_for_each_of_its_own(run, generator, data, tmp_path, monkeypatch):
    expected = "{}\n\n{}\n".format(*(ranked[0].text for ranked in generator.generate(TEXTS)))
    (tmp_path / "in.txt").write_bytes(data)
    assert run(f"--input={tmp_path}/in.txt", f"--output={tmp_path}/out.txt")[:2] == (0, "")
    assert (tmp_path / "out.txt").read_text() == expected
    with open(tmp_path / "in.txt") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert run()[1] == expected


def test_jsonl_carries_whole_results_and_chat_uses_the_template(run, generator):
    row = json.loads(run("w5", "--format=jsonl", "--chat", "--decoder_prefix=w8")[1])
    result = generator.generate([[3, 5, 4, 8]])[0][0]
    fields = ("text", "tokens", "score", "token_log_probs", "finish_reason")
    assert row == {"input": "w5", "results": [{name: getattr(result, name) for name in fields}]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["w5", "--num_beam=2"], "did you mean 'num_beams'"),
        (["w5", "--num_beams=two"], "num_beams"),
        (["w5", "--option=top_k=5"], "top_k"),
        (["w5", "--input=x"], "not both"),
        (["w5", "--encoding=cp1252"], "--encoding is for files"),
        (["w5", "--source=x"], "generate does not take --source"),
        (["w5", "--regex=a", "--phrases=b"], "one constraint"),
        (["w5", "--num_beams=1000000000"], "GB"),
        (["--input=missing.txt"], "missing.txt"),
        (["w5", "--output=missing/out.txt"], "existing folder"),
        (["w5", "w5 " * 17], "text 2 has 17 tokens, but the model has 16 positions; shorten it or pass --truncate"),
    ],
)
def test_a_mistake_gives_one_line(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out.count("\n"), err.count("\n")) == (2, int("text 2" in message), 1)
    assert message in err


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("utf-16-le", 1), ("cp1252", 2)])
def test_a_file_in_another_encoding_is_refused_by_line_unless_that_is_named(run, tmp_path, encoding, line):
    (path := tmp_path / "my input.txt").write_text("w5\nw6 é\n", encoding=encoding)
    assert f"{path}, line {line} is not utf-8 text; name its encoding with --encoding" in run(f"--input={path}")[2]
    assert run(f"--input={path}", f"--encoding={encoding}")[1] == run("w5", "w6 é")[1]


def test_json_lines_give_their_field_and_separators_inside_a_line_end_none(run, tmp_path):
    (tmp_path / "in.jsonl").write_text('\ufeff{"text": "w5\u2028w6", "other": "w9"}\r\n\r\n"w7"', encoding="utf-8")
    rows = [json.loads(line) for line in run(f"--input={tmp_path}/in.jsonl", "--format=jsonl")[1].splitlines()]
    assert [(row["input"], len(row["results"])) for row in rows] == [("w5\u2028w6", 1), ("", 0), ("w7", 1)]
    assert run(f"--input={tmp_path}/in.jsonl", "--field=other")[1].startswith(run("w9")[1])
    assert "line 1 has no text in the field 'id'" in run(f"--input={tmp_path}/in.jsonl", "--field=id")[2]


def test_chat_takes_conversations_as_they_are_and_refuses_token_ids(run, tmp_path):
    (path := tmp_path / "in.jsonl").write_text('[{"role": "user", "content": "w5"}]\n[5, 6]')
    status, out, err = run(f"--input={path}", "--chat")
    assert (status, out) == (2, run("w5", "--chat")[1]) and "not token ids" in err


def test_windows_change_no_sample_and_a_bad_line_leaves_the_earlier_outputs(run, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("w5\n\nw5\nw5\nw5\n")
    flags = [f"--input={tmp_path}/in.txt", "--do_sample", "--seed=1"]
    whole = run(*flags)[1]
    monkeypatch.setattr("decodax.runtime.text.reading.READ_AHEAD", 3)
    (tmp_path / "in.txt").write_text("w5\n\nw5\nw5\nw5\n\n" + "w5 " * 17)
    status, out, err = run(*flags)
    assert (status, out) == (2, whole) and len(set(whole.splitlines())) > 2
    assert "in.txt, line 7 has 17 tokens" in err and "answers the first 5 inputs" in err
    (tmp_path / "in.txt").write_bytes(b"w5\n\xff")
    assert run(*flags)[:2] == (2, whole[: whole.index("\n") + 1])


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 1)])
def test_a_write_that_is_cut_short_leaves_whole_lines(run, tmp_path, monkeypatch, error, status):
    class Filling(io.FileIO):
        def write(self, data):
            if not self.tell():
                return super().write(data)
            super().write(data[:1])
            raise error

    monkeypatch.setattr(output, "open", lambda path, *_, **__: Filling(path, "w"), raising=False)
    found, _, err = run(*TEXTS, f"--output={tmp_path}/out.txt")
    assert (found, (tmp_path / "out.txt").read_text()) == (status, run(TEXTS[0])[1])
    assert "answers the first 1 inputs" in err


def test_an_existing_output_survives_a_bad_model_a_bad_input_and_being_the_input(run, tmp_path):
    (path := tmp_path / "file.txt").write_text("w5\n")
    (tmp_path / "link.txt").hardlink_to(path)
    assert cli.run(["generate", str(tmp_path), "w5", f"--output={path}"]) == 2
    assert run("w5 " * 17, f"--output={path}")[0] == 2
    assert "is also an input" in run(f"--input={tmp_path}/link.txt", f"--output={path}")[2]
    assert "is also an input" in run("w5", f"--choices={path}", f"--output={path}")[2]
    assert path.read_text() == "w5\n"


def test_a_line_past_the_limit_is_refused(run, tmp_path):
    (tmp_path / "in.txt").write_text("\n" + "x" * (LONGEST_TEXT + 1))
    assert f"line 2 has more than the limit of {LONGEST_TEXT:,}" in run(f"--input={tmp_path}/in.txt")[2]


def test_a_closed_pipe_ends_quietly():
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run([sys.executable, "-m", "decodax", "--help"], stdout=write, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_evaluate_prints_metrics_and_writes_hypotheses_and_settings(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pathlib.Path("source").write_text("w5 w6\n\nw7\n")
    pathlib.Path("reference").write_text(expected := run("--input=source", "--num_beams=2")[1])
    flags = ["--source=source", "--reference=reference", "--num_beams=2", "--metrics=chrf,exact_match"]
    for name in ("hypotheses.txt", "hypotheses-2.txt"):
        status, out, _ = run(*flags, command="evaluate")
        assert status == 0 and "chrf\t100.0\tnrefs:1" in out and "exact_match\t100.0" in out
        assert pathlib.Path(name).read_text() == expected
    settings = json.loads(pathlib.Path("hypotheses.txt.json").read_text())
    assert decodax.from_json(json.dumps(settings["search"])) == decodax.BeamSearch(num_beams=2, max_new_tokens=4)
    pathlib.Path("reference").write_text("w5\n")
    assert "source has 3 lines, and reference has 1" in run(*flags, command="evaluate")[2]


def test_constraints_and_pictures_are_reachable(run, tmp_path):
    (tmp_path / "choices.txt").write_text("w9 w8\n")
    assert run("w5", f"--choices={tmp_path}/choices.txt", "--eos_token_id=1")[1] == " w9 w8\n"
    assert "w20" in run("w5", "--phrases=w20", "--num_beams=2", "--rule=ctranslate2")[1]
    assert run("w5", "--num_beams=2", f"--output={tmp_path}/tree.png", command="inspect")[0] == 0
    assert (tmp_path / "tree.png").read_bytes().startswith(b"\x89PNG")


def test_a_missing_extra_is_named_with_its_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert "pip install 'decodax[constraints]'" in run("w5", "--regex=w7", "--eos_token_id=1")[2]


def test_help_imports_neither_jax_nor_transformers():
    code = "import sys; from decodax.runtime.cli import main; main.run(['--help'])\n"
    code += "assert not {'jax', 'transformers'} & sys.modules.keys()"
    assert (
        "--num_beams" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache folder by XDG_CACHE_HOME")
def test_the_command_keeps_compiled_programs_in_the_users_cache_folder(folder, generator, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    command = [sys.executable, "-m", "decodax", "generate", folder, *TEXTS]
    done = subprocess.run(command, capture_output=True, text=True, env=environment | {"XDG_CACHE_HOME": str(tmp_path)})
    assert done.stdout == lines(generator.generate(TEXTS))
    assert list((tmp_path / "decodax" / "jax").iterdir())


def test_sampling_flags_and_metrics_reach_jsonl(run, generator):
    flags = [
        "--do_sample",
        "--seed=3",
        "--top_p=0.9",
        "--logit_bias=[[9,3.5]]",
        "--stop_strings=w9",
        "--output_metrics",
    ]
    [found] = json.loads(run("w5", *flags, "--format=jsonl")[1])["results"]
    options = {"do_sample": True, "seed": 3, "top_p": 0.9, "logit_bias": {9: 3.5}, "output_metrics": True}
    [[expected]] = generator.generate("w5", stop_strings="w9", **options)
    assert (found["tokens"], found["finish_reason"]) == (expected.tokens, "stop")
    assert found["metrics"]["attention_entropy"] == expected.metrics.attention_entropy.tolist()
    assert "add --format=jsonl" in run("w5", *flags)[2]


def test_a_terminal_gets_the_text_piece_by_piece(run, generator, monkeypatch):
    shown = []

    class Terminal(io.BytesIO):
        def isatty(self):
            return True

        def write(self, data):
            shown.append(data.decode())
            return len(data)

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(Terminal()))
    assert run("w5 w6")[0] == 0
    assert "".join(shown) == lines(generator.generate("w5 w6"))
    assert len([piece for piece in shown if piece.strip()]) == len("".join(shown).split()) > 1


@pytest.mark.parametrize("form", ["text", "jsonl"])
def test_a_run_that_is_resumed_from_any_point_gives_the_output_of_one_run(run, tmp_path, form):
    (tmp_path / "in.txt").write_text("w5\n\nw5\nw5\n")
    path = tmp_path / "out"
    flags = [f"--input={tmp_path}/in.txt", f"--output={path}", f"--format={form}", "--slots=1"]
    flags += ["--do_sample", "--seed=1", "--num_return_sequences=2"]
    assert run(*flags, "--resume")[0] == 0
    whole = path.read_bytes()
    ends = [index + 1 for index, byte in enumerate(whole) if byte == ord("\n")]
    for size in (0, 3, *ends, len(whole) - 2):
        path.write_bytes(whole[:size])
        assert (run(*flags, "--resume")[0], path.read_bytes()) == (0, whole)
    for other, message in (("w5\n", "more answers than"), ("\nw6\nw5\nw5\n", "does not answer")):
        (tmp_path / "in.txt").write_text(other)
        status, _, err = run(*flags, "--resume")
        assert (status, path.read_bytes()) == (2, whole) and message in err


def test_sigterm_says_how_far_it_got(folder, tmp_path):
    command = [sys.executable, "-m", "decodax", "generate", folder]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}) as process:
        process.stdin.write(b"w5\n" * 256)
        process.stdin.flush()
        assert process.stdout.readline()
        process.terminate()
        assert (process.wait(), b"answers the first" in process.stderr.read()) == (143, True)
