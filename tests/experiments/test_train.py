import json
import os
import pathlib
import subprocess
import sys
import time

import pytest

import decodax

FOLDER = pathlib.Path(__file__).parents[2] / "experiments"
SMALL = ["steps=12", "warmup_steps=2", "evaluate_every=4", "save_every=2", "rows=2", "train_size=40", "test_size=4"]
SMALL += ["model.encoder.num_layers=1", "model.decoder.num_layers=1", "model.decoder.block.dropout=0.1"]


@pytest.fixture
def start(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

    def start(name, *changes):
        command = [sys.executable, FOLDER / "train.py", FOLDER / "reverse.py", "--run_dir", tmp_path / name]
        command += ["--set", *SMALL, *changes]
        return subprocess.Popen(command, env=os.environ | cache, stderr=subprocess.PIPE, text=True)

    return start


def finish(process):
    message = process.communicate()[1]
    assert process.returncode == 0, message


def test_a_run_killed_while_saving_resumes_to_the_same_weights_but_not_under_another_config(start, tmp_path):
    finish(start("whole"))
    for moment in ("checkpoints/4*tmp*", "checkpoints/8"):
        process = start("broken")
        while process.poll() is None and not list((tmp_path / "broken").glob(moment)):
            time.sleep(0.001)
        process.kill()
        process.communicate()
        assert process.returncode == -9
    # As the first release wrote it.
    stored = json.loads((tmp_path / "broken" / "config.json").read_text())
    del stored["config"]["search"]["@unset"], stored["config"]["search"]["normalize"]
    (tmp_path / "broken" / "config.json").write_text(json.dumps(stored))
    finish(start("broken"))

    whole, broken = (json.loads((tmp_path / name / "results.json").read_text()) for name in ("whole", "broken"))
    assert whole["loss"] == broken["loss"] and len(whole["loss"]) == 12
    weights = {(tmp_path / name / "best" / "model.safetensors").read_bytes() for name in ("whole", "broken")}
    assert len(weights) == 1
    assert decodax.load(tmp_path / "broken" / "best").defaults["eos_token_id"] == 1
    assert (tmp_path / "broken" / "curve.png").read_bytes().startswith(b"\x89PNG")

    other = start("broken", "search.num_beams=2")
    assert "search.num_beams was 4, now 2" in other.communicate()[1] and other.returncode == 2
