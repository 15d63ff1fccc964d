"""Users' programs pass `mypy --strict`: every public name, an annotated program, and the manual's pages."""

import subprocess
import sys
from importlib.util import find_spec

import toolkit
from project.pages import PAGES, ROOT, program

import polykern as pk

# What other libraries' types say is no test of polykern's, and reading them takes minutes.
SETTINGS = f"""
[mypy]
strict = True
mypy_path = {ROOT / "src"}
[mypy-polykern.*]
ignore_errors = True
[mypy-torch.*,jax.*,dask.*,distributed.*,numba.*,cupy.*,pyopencl.*,mpi4py.*,PIL.*,scipy.*]
follow_imports = skip
follow_imports_for_stubs = True
ignore_missing_imports = True
"""
UNANNOTATED = (
    "# mypy: allow-untyped-defs, allow-untyped-calls, allow-incomplete-defs, allow-untyped-decorators"
)


def test_users_programs_pass_mypy(tmp_path):
    if not find_spec("mypy"):
        toolkit.missing("mypy is not installed: pip install -e '.[test]'")
    (tmp_path / "mypy.ini").write_text(SETTINGS, "utf-8")
    (tmp_path / "names.py").write_text(f"from polykern import {', '.join(pk.__all__)}\n")
    for page in PAGES:
        (tmp_path / f"{page.stem.replace('-', '_')}_md.py").write_text(UNANNOTATED + program(page), "utf-8")
    files = [*tmp_path.glob("*.py"), ROOT / "tests/project/typed_program.py"]
    result = subprocess.run(
        [sys.executable, "-m", "mypy", *files], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_completion_offers_every_public_name():
    assert set(dir(pk)) >= set(pk.__all__) and all(hasattr(pk, name) for name in pk.__all__)
