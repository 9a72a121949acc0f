import errno
import fcntl
import itertools
import os
import subprocess
import sys
import threading

import pytest

from decodax.pretrained import staging
from decodax.pretrained.files import Files

OLD = dict.fromkeys(["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"], "old")
NEW = dict.fromkeys(["config.json", "generation_config.json", "model.safetensors"], "new")
# It dies without cleaning up, just before the removal or rename whose number it is given.
KILLED_SAVE = f"""
import itertools, os, pathlib, runpy, sys
publish = runpy.run_path({staging.__file__!r})["publish"]
moves = itertools.count()
def die(event, _):
    if event in ("os.rename", "os.remove") and next(moves) == int(sys.argv[2]):
        os._exit(9)
sys.addaudithook(die)
write = lambda staged: [(staged / name).write_text("new") for name in {list(NEW)}]
publish(pathlib.Path(sys.argv[1]), write, key="config.json", replaced=lambda _: {list(OLD)})
"""


def save(folder, contents, meanwhile=lambda: None):
    def write(staged):
        for name, text in contents.items():
            (staged / name).write_text(text)
        meanwhile()

    staging.publish(folder, write, key="config.json", replaced=lambda _: OLD)


def kill_a_save(folder, moment):
    status = subprocess.run([sys.executable, "-c", KILLED_SAVE, folder, str(moment)]).returncode
    assert status in (0, 9)
    return status == 9


def visible(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def test_a_save_killed_at_any_moment_leaves_one_checkpoint_or_a_refusal_and_the_next_clears_up(tmp_path):
    outcomes = set()
    for moment in itertools.count():
        save(tmp_path, OLD)
        assert sorted(os.listdir(tmp_path)) == sorted(OLD)
        if not kill_a_save(tmp_path, moment):
            break
        if (tmp_path / "config.json").exists():
            assert visible(tmp_path) in (OLD, NEW)
            outcomes.add(visible(tmp_path)["config.json"])
            continue
        with pytest.raises(FileNotFoundError, match="cut short; save it again") as error:
            Files(tmp_path, None)
        outcomes.add("refused")
        if ready := staging.files_left_to_move(tmp_path):
            assert str(ready) in str(error.value)
            assert visible(tmp_path) | visible(ready) == NEW
            outcomes.add("movable")
    assert outcomes == {"old", "refused", "movable", "new"}


def test_what_a_killed_first_save_left_beside_its_folder_is_removed_but_not_the_users_own(tmp_path):
    (tmp_path / ".saving-mine/notes").mkdir(parents=True)
    assert kill_a_save(tmp_path / "first", 0)
    assert len(os.listdir(tmp_path)) == 2
    save(tmp_path / "second", NEW)
    assert sorted(os.listdir(tmp_path)) == [".saving-mine", "second"]


@pytest.mark.parametrize("name", [".", "new"])
def test_a_running_save_keeps_its_files_while_another_comes_and_goes(tmp_path, name):
    folder = tmp_path / name
    save(folder, NEW, meanwhile=lambda: save(folder, OLD))
    assert visible(folder) == NEW
    assert not list(tmp_path.rglob(".saving-*"))


def test_saves_that_end_together_do_not_mix(tmp_path):
    barrier = threading.Barrier(4)
    contents = [dict.fromkeys(NEW, str(number)) for number in range(4)]
    threads = [threading.Thread(target=save, args=(tmp_path, one, barrier.wait)) for one in contents]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert visible(tmp_path) in contents
    assert sorted(os.listdir(tmp_path)) == sorted(NEW)


def test_files_that_are_left_to_move_outlive_ctrl_c_and_a_later_save_that_fails(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    save(tmp_path, OLD)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(tmp_path), "replace", interrupt)
        save(tmp_path, NEW)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, OLD, meanwhile=interrupt)
    assert visible(staging.files_left_to_move(tmp_path)) == NEW


def test_a_file_system_without_locks_can_be_saved_to(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    save(tmp_path, NEW, meanwhile=lambda: save(tmp_path, OLD))
    assert visible(tmp_path) == NEW
