import ast
import configparser
import importlib.metadata
import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[1]
MAY_IMPORT = {
    "configs": set(),
    "layers": {"configs"},
    "decoding": {"configs", "layers"},
    "pretrained": {"configs", "layers"},
    "runtime": {"configs", "layers", "decoding", "pretrained"},
}


def _imports(path):
    """Each module that a file imports, by its absolute name, and whether it is imported relatively."""
    tree = ast.parse(path.read_bytes())
    package = ("decodax", *path.relative_to(ROOT).parent.parts)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) - node.level + 1]] if node.level else []
            base += filter(None, [node.module])
            yield from ((".".join([*base, alias.name]), bool(node.level)) for alias in node.names)


def _sources(folder):
    return sorted((ROOT / folder).rglob("*.py"))


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_those_below_it_and_only_relatively(folder):
    imports = [found for path in _sources(folder) for found in _imports(path)]
    ours = {name.split(".")[1] for name, relative in imports if relative}
    others = {name.split(".")[0] for name, relative in imports if not relative}
    assert others and ours <= MAY_IMPORT[folder] | {folder}
    assert not others & {"decodax", "api", "torch", *MAY_IMPORT}


def test_search_knows_no_layer_but_only_kernels():
    names = [name for path in _sources("decoding") for name, _ in _imports(path) if name.startswith("decodax.layers")]
    assert all(name.startswith("decodax.layers.kernels.") for name in names)


def test_no_module_imports_a_private_name_of_another():
    imports = [found for folder in MAY_IMPORT for path in _sources(folder) for found in _imports(path)]
    assert not [name for name, relative in imports if relative and "._" in name]


@pytest.mark.parametrize(
    ("words", "place"),
    [("default_backend(", "layers/kernels/platform.py"), ("import transformers", "pretrained/tokenizer.py")],
)
def test_one_file_knows_the_platform_and_one_imports_transformers(words, place):
    paths = [path for folder in MAY_IMPORT for path in _sources(folder) if words in path.read_text(encoding="utf-8")]
    assert paths == [ROOT / place]


def test_every_folder_of_the_source_is_packaged_and_has_its_tests_under_the_same_path():
    folders = {path.parent.relative_to(ROOT) for folder in MAY_IMPORT for path in _sources(folder)}
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert set(setup["options"]["packages"].split()) == {"decodax", *(".".join(("decodax", *f.parts)) for f in folders)}
    assert not [folder for folder in folders if not list((ROOT / "tests" / folder).glob("test_*.py"))]


def test_every_library_that_is_imported_is_declared():
    """Another package may bring one today, and drop it in its next release."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = "\n".join([setup["options"]["install_requires"], *setup["options.extras_require"].values()]).split()
    declared = {re.match(r"[\w-]+", line)[0].lower().replace("_", "-") for line in lines}
    paths = [path for folder in (*MAY_IMPORT, "tests", "experiments") for path in _sources(folder)]
    imported = {name.split(".")[0] for path in paths for name, relative in _imports(path) if not relative}
    owners = importlib.metadata.packages_distributions()
    libraries = [{owner.lower().replace("_", "-") for owner in owners[name]} for name in imported & owners.keys()]
    assert len(libraries) > 20 and not [names for names in libraries if not names & declared]


def test_the_whole_namespace_imports_nothing_optional():
    code = "import sys; from decodax import *; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "flax" in loaded
    assert not {"torch", "av", "jiwer", "matplotlib", "orbax", "llguidance", "transformers", "sacrebleu", "nltk"} & set(
        loaded
    )
