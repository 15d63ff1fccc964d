import subprocess
import sys

import pytest

# The CUDA driver reserves gigabytes of addresses, and leaves single free pages between them.
SCATTERED = """
import math, mmap, numpy as np, polykern as pk
from polykern.native import toolchain

def find_among_holes(self, name, find=toolchain.Library.find):
    pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(4000)]
    for _ in range(4):
        pages.append(mmap.mmap(-1, 8 << 30, mmap.MAP_PRIVATE, prot=0))
        pages += [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(1000)]
    for page in pages[4500::1001]:
        page.close()
    return find(self, name)

toolchain.Library.find = find_among_holes

@pk.kernel
def exponential(x):
    x[pk.global_id(0)] = math.exp(x[pk.global_id(0)])

x = np.ones(40, np.float32)
exponential.launch(x.size, x)
assert np.allclose(x, math.e)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux maps pages")
def test_code_and_its_constants_stay_together_in_a_scattered_address_space(tmp_path):
    (script := tmp_path / "scattered.py").write_text(SCATTERED)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
