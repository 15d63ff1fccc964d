"""Runs a command with the test driver installed."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from ze_driver.installation import environment

with tempfile.TemporaryDirectory() as folder:
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ["PATH"]))
    status = subprocess.call(sys.argv[1:], env=environment(folder) | {"PATH": path})
sys.exit(status if status >= 0 else 128 - status)
