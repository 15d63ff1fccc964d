"""Intel's compiler for its GPUs, and Khronos's tools."""

import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import toolkit


def run(tool, *arguments, folder=None):
    if tool == "ocloc" and platform.machine() != "x86_64":
        pytest.skip("ocloc exists only for x86-64")
    path = shutil.which(tool) or toolkit.missing(f"{tool} is not installed")
    done = subprocess.run([path, *arguments], cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr


def _output(content, command, pattern):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input").write_bytes(content)
        run(*command, folder=folder)
        return b"".join(path.read_bytes() for path in Path(folder).glob(pattern))


def spirv_of(source):
    command = "ocloc", "compile", "-file", "input", "-device", "pvc", "-spv_only", "-options", "-cl-std=CL2.0"
    return _output(source.encode(), command, "*.spv")


def assembled(text):
    return _output(text.encode(), ("spirv-as", "--target-env", "spv1.2", "input", "-o", "output"), "output")


def validate(module):
    """Older releases of the validator refuse 64-bit atomics for OpenCL, which has them as an extension."""
    has_wide_atomics = (2 << 16 | 17).to_bytes(4, "little") + (12).to_bytes(4, "little") in module
    _output(
        module, ("spirv-val", "--target-env", "spv1.2" if has_wide_atomics else "opencl2.2", "input"), "no"
    )


def native(module, device, flags=""):
    command = "ocloc", "compile", "-spirv_input", "-file", "input", "-device", device, "-options", flags
    return _output(module, command, "*.bin")
