import pathlib
import re
import subprocess
import sys

import pytest

DOCS = pathlib.Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(
    "page",
    [
        "own-model.md",
        "own-strategy.md",
        "search.md",
        "sampling.md",
        "strategies.md",
        "training.md",
        "models.md",
        "masks.md",
    ],
)
def test_the_examples_that_need_no_download_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    done = subprocess.run([sys.executable, "-c", "\n".join(blocks)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
