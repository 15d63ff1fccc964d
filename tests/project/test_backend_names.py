"""Nothing above `adapters/` branches on a backend's name: it asks the device what it can do."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "src" / "polykern"
BACKENDS = {"native_cpu", "cuda", "hip", "level_zero", "opencl"}


def is_backend(node):
    """Whether this is a backend's name, a selector that starts with one, or a collection with either."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(is_backend, node.elts))
    return isinstance(node, ast.Constant) and str(node.value).partition(":")[0] in BACKENDS


def branches(source):
    """The lines that test for a backend, or import one's adapter."""
    tree = ast.parse(source)
    aliases = {
        ast.unparse(node.targets[0])
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and is_backend(node.value)
    }
    for node in ast.walk(tree):
        match node:
            case ast.Compare():
                tested = [node.left, *node.comparators]
            case ast.MatchValue():
                tested = [node.value]
            case ast.Call(func=ast.Attribute(attr="startswith" | "endswith")):
                tested = node.args
            case ast.Import() | ast.ImportFrom():
                paths = (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names)
                tested = [ast.Constant(path.partition("adapters.")[2].partition(".")[0]) for path in paths]
            case _:
                continue
        if any(is_backend(operand) or ast.unparse(operand) in aliases for operand in tested):
            yield node.lineno


def test_nothing_above_the_adapters_branches_on_a_backend():
    files = [path for path in PACKAGE.rglob("*.py") if PACKAGE / "adapters" not in path.parents]
    assert files
    assert [f"{path}:{line}" for path in files for line in branches(path.read_bytes())] == []


@pytest.mark.parametrize(
    "source",
    [
        "if device.backend == 'cuda': pass",
        "fast = backend not in ('hip', 'other')",
        "match backend:\n case 'opencl': pass",
        "selector.startswith('level_zero:')",
        "HOST = 'native_cpu'\nbackend != HOST",
        "from polykern.adapters.cuda.driver import call",
        "from polykern.adapters import native_cpu",
    ],
)
def test_a_branch_would_be_found(source):
    assert list(branches(source))
