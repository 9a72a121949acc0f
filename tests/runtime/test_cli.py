import io
import json
import os
import subprocess
import sys

import pytest
import tiny

import decodax
from decodax.runtime import cli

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
    monkeypatch.setattr(cli, "_keep_compiled_programs", lambda: None)
    return lambda *arguments: (cli.run(["generate", folder, *arguments]), *capsys.readouterr())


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
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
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
        (["--input=missing.txt"], "missing.txt"),
        (["w5", "--output=missing/out.txt"], "existing folder"),
        (["w5", "w5 " * 17], "text 2 has 17 tokens, but the model has 16 positions; shorten it or pass --truncate"),
    ],
)
def test_a_mistake_gives_one_line(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_a_file_in_another_encoding_is_refused(run, tmp_path):
    (tmp_path / "in.txt").write_text("w5", encoding="utf-16")
    assert "not UTF-8" in run(f"--input={tmp_path}/in.txt")[2]


def test_help_does_not_import_jax():
    code = "import sys; from decodax.runtime import cli; cli.run(['--help']); assert 'jax' not in sys.modules"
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
    terminal = type(
        "Terminal", (io.StringIO,), {"isatty": lambda _: True, "flush": lambda s: shown.append(s.getvalue())}
    )()
    monkeypatch.setattr(sys, "stdout", terminal)
    assert run("w5 w6")[0] == 0
    assert terminal.getvalue() == lines(generator.generate("w5 w6"))
    assert len(set(shown)) == len(terminal.getvalue().split()) > 1
