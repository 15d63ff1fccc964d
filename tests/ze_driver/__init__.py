"""A Level Zero driver for tests. The real loader and its validation layer call it, and it runs kernels
asynchronously on Intel's OpenCL runtime for CPUs, posing as a GPU.

    python -m tests.ze_driver python -m polykern conform level_zero
    python -m tests.ze_driver pytest --devices level_zero:0

It refuses what the specification forbids, and says so on stderr in a line that starts with `VIOLATION`.
"""

import sys
from pathlib import Path

VIOLATION = "Level Zero violation"
SETTINGS = "ZE_TEST_DRIVER"  # a variable that holds JSON: see `state.Settings`
RUNTIME = Path(sys.prefix, "lib/libintelocl.so")
