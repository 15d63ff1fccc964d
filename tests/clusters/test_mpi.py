"""The MPI example, as three processes on this machine."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import toolkit

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "halo_exchange.py"


def test_three_ranks_exchange_halos():
    launcher = shutil.which("mpiexec.gforker", path=Path(sys.executable).parent)  # It only forks.
    if not (launcher and find_spec("mpi4py")):
        toolkit.missing("mpich and mpi4py are not installed: pip install -e '.[test]'")
    command = [launcher, "-n", "3", sys.executable, EXAMPLE, "--size", "10", "--steps", "12"]
    local = os.environ | {"MPIR_CVAR_CH3_INTERFACE_HOSTNAME": "127.0.0.1", "UCX_TLS": "self,sm"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=local)
    assert done.returncode == 0, done.stderr
    plate = np.zeros((12, 12))
    plate[4:9, 4:9] = 1
    for _ in range(12):
        around = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
        plate[1:-1, 1:-1] += 0.2 * (around - 4 * plate[1:-1, 1:-1])
    heat = re.fullmatch(r"3 ranks agree with one; the plate holds (\S+) of heat\n", done.stdout)
    assert float(heat[1]) == pytest.approx(plate.sum(), abs=1e-3)


def test_the_manual_shows_the_example_as_it_is():
    (shown,) = re.findall(
        r"```python\n(from mpi4py.*?)```", (ROOT / "docs/clusters.md").read_text("utf-8"), re.S
    )
    assert shown[shown.index("def exchange") :] in EXAMPLE.read_text("utf-8")
