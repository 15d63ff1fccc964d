"""Foreign programs: binaries and source that polykern's own compiler did not write.

`builds` turns source into a binary, `formats` recognises and checks any binary, and `program` loads it.
`signatures` says what a kernel takes, and `kernels` launches it by the path of every other kernel.
"""

from polykern.runtime.programs.kernels import ForeignKernel
from polykern.runtime.programs.program import Program
from polykern.runtime.programs.signatures import LocalMemory, aligned, pointer

__all__ = ["ForeignKernel", "LocalMemory", "Program", "aligned", "pointer"]
