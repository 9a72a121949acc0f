import os
import subprocess
import sys

from decodax.runtime.cli import program_cache

COMPILES = """
import jax
from decodax.runtime.cli.program_cache import keep_compiled_programs
keep_compiled_programs()
print(jax.jit(lambda x: x + 1)(1))
"""


def test_the_entries_that_were_used_longest_ago_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(program_cache, "MOST_BYTES", 25)
    for name, used in {"a": 3, "b": 1, "c": 4, "d": 2}.items():
        (tmp_path / f"{name}-cache").write_bytes(bytes(10))
        os.utime(tmp_path / f"{name}-cache", (used, 0))
    program_cache.prune(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a-cache", "c-cache"]


def test_a_damaged_entry_is_replaced_without_a_word(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}

    def run():
        done = subprocess.run([sys.executable, "-c", COMPILES], env=environment, capture_output=True, text=True)
        assert done.stdout == "2\n" and "cache" not in done.stderr

    run()
    [entry] = tmp_path.rglob("*lambda*-cache")
    entry.write_bytes(b"cut")
    run()
    assert len(entry.read_bytes()) > 100
