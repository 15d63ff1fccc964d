"""The Python in the README and the manual runs, and their links lead somewhere."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
import toolkit
from project.pages import BLOCK, PAGES, TEXTS, program

import polykern as pk

LIBRARIES = ("torch", "jax", "numba", "dask", "distributed", "mpi4py", "pyopencl", "PIL")


def uses(block, library):
    return re.search(rf"(import|from) {library}\b|\b{library}\.\w", block)


def lacks(block):
    """What a block needs, other than a GPU, and this machine has not."""
    absent = [name for name in LIBRARIES if uses(block, name) and not find_spec(name)]
    needs_opencl = re.search(r'devices?\("opencl"\)', block)
    return absent + ["an OpenCL device"] * bool(needs_opencl and not pk.devices("opencl"))


def can_run(block):
    return not lacks(block) and not (uses(block, "cupy") and not (find_spec("cupy") and pk.devices("cuda")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    source = program(page, can_run)
    if not pk.devices("gpu") and page.name != "tutorial.md":
        source = re.sub(r'(device[(=])"(gpu|cuda)(:\w+)?"', r'\1"cpu"', source).replace(".cuda()", "")
    script = tmp_path / f"{page.stem}_examples.py"
    script.write_text(source, "utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    if absent := {need for block in BLOCK.findall(TEXTS[page]) for need in lacks(block)}:
        toolkit.missing(f"the blocks that need {' or '.join(sorted(absent))} were not run")


@pytest.mark.parametrize("page", TEXTS, ids=lambda page: page.name)
def test_no_block_hides_from_the_tests(page):
    assert len(re.findall(r"```\s*i?py", TEXTS[page], re.IGNORECASE)) == len(BLOCK.findall(TEXTS[page]))
    assert "find_spec" not in program(page)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", TEXTS, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", TEXTS[page], flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
