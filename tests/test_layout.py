import ast
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
MAY_IMPORT = {
    "configs": set(),
    "layers": {"configs"},
    "decoding": {"configs"},
    "pretrained": {"configs", "layers"},
    "runtime": {"configs", "layers", "decoding", "pretrained"},
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it_and_only_relatively(folder):
    nodes = [node for path in (ROOT / folder).glob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    froms = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    ours = {(node.module or alias.name).split(".")[0] for node in froms if node.level == 2 for alias in node.names}
    others = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    others += [node.module for node in froms if not node.level]
    assert others and ours <= MAY_IMPORT[folder]
    assert not {name.split(".")[0] for name in others} & {"decodax", "api", "torch", "transformers", *MAY_IMPORT}


def test_the_whole_namespace_imports_nothing_optional():
    code = "import sys; from decodax import *; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "flax" in loaded
    assert not {"torch", "matplotlib", "orbax", "outlines_core", "sacrebleu", "nltk"} & set(loaded)
