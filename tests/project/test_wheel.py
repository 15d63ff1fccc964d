"""The wheel holds the whole package, and works away from the checkout."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import toolkit

ROOT = Path(__file__).parents[2]

PROGRAM = """
import math
import numpy as np
import polykern as pk

@pk.kernel
def powers(out):
    out[pk.global_id(0)] = math.exp(pk.global_id(0))

out = np.zeros(20)
powers.launch(20, out)
np.testing.assert_allclose(out, np.exp(np.arange(20)))
print(pk.__file__)
"""


def test_the_installed_wheel_runs_a_kernel(tmp_path):
    if not find_spec("hatchling"):
        toolkit.missing("hatchling is not installed: pip install -e '.[test]'")
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    [wheel] = tmp_path.glob("*.whl")
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--target", site, wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert (site / "polykern" / "py.typed").exists()

    (tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(site), *sys.path]),
        "POLYKERN_CACHE_DIR": str(tmp_path / "cache"),
    }
    printed = subprocess.check_output(
        [sys.executable, "program.py"], cwd=tmp_path, env=environment, text=True
    )
    assert Path(printed.strip()) == site / "polykern" / "__init__.py"
