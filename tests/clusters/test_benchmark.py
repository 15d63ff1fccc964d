"""The cluster benchmark runs, and its results are right."""

import re
import subprocess
import sys
from pathlib import Path


def test_at_a_tiny_size():
    options = ["--mebibytes", "1", "--workers", "1", "--rounds", "1"]
    command = [sys.executable, "-m", "benchmarks.suites.clusters", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert re.search(r"compiles by a worker .*\| 1 .*\| met", done.stdout), done.stdout
