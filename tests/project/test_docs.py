"""The Python in the README and the manual runs. A page's blocks are one program, in order."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import polykern as pk

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.name == "README.md" or BLOCK.search(page.read_text("utf-8"))
]


def program(text):
    """The blocks, on the lines where the page has them, less those that use an absent library."""
    absent = [name for name in ("torch", "cupy", "jax", "numba") if not find_spec(name)]
    source = ""
    for block in BLOCK.finditer(text):
        if not any(re.search(rf"import {name}|\b{name}\.\w", block[1]) for name in absent):
            source += "\n" * (text.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
    if not pk.devices("gpu"):
        source = re.sub(r'(device[(=])"(gpu|cuda)(:\w+)?"', r'\1"cpu"', source).replace(".cuda()", "")
    return source


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    text = page.read_text("utf-8")
    assert BLOCK.search(text), "the page has no example"
    script = tmp_path / f"{page.stem}_examples.py"
    script.write_text(program(text), "utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
