"""Each suite is a function from a scale ("quick", "small" or "large") to rows."""

from functools import partial

from benchmarks.rows import faster
from benchmarks.suites import (
    allocating,
    arguments,
    compiling,
    frameworks,
    graphs,
    kernels,
    launching,
    opencl_kernels,
    opencl_launching,
    tensors,
    wide,
)

SUITES = {
    "cpu": partial(kernels.rows, "cpu"),
    "cpu-wide": partial(wide.rows, "cpu"),
    "cpu-interfaces": partial(wide.interfaces, "cpu"),
    "cpu-scaling": kernels.scaling,
    "cpu-launch": partial(launching.rows, "cpu"),
    "cpu-arguments": partial(arguments.rows, "cpu"),
    "cpu-memory": partial(launching.memory, "cpu"),
    "cpu-pool": partial(allocating.pool, "cpu"),
    "cpu-graphs": partial(graphs.rows, "cpu"),
    "cpu-tensors": partial(tensors.rows, "cpu"),
    "cpu-frameworks": partial(frameworks.rows, "cpu"),
    "cpu-compile": partial(compiling.rows, "cpu"),
    "cpu-startup": compiling.startup,
    "cuda": partial(kernels.rows, "cuda"),
    "cuda-wide": partial(wide.rows, "cuda"),
    "cuda-interfaces": partial(wide.interfaces, "cuda"),
    "cuda-launch": partial(launching.rows, "cuda"),
    "cuda-arguments": partial(arguments.rows, "cuda"),
    "cuda-memory": partial(launching.memory, "cuda"),
    "cuda-pool": partial(allocating.pool, "cuda"),
    "cuda-copies": allocating.copies,
    "cuda-graphs": partial(graphs.rows, "cuda"),
    "cuda-tensors": partial(tensors.rows, "cuda"),
    "cuda-frameworks": partial(frameworks.rows, "cuda"),
    "cuda-compile": partial(compiling.rows, "cuda"),
    "pocl": partial(opencl_kernels.rows, "pocl"),
    "intel": partial(opencl_kernels.rows, "intel"),
    "nvidia-opencl": partial(opencl_kernels.rows, "nvidia"),
    "pocl-launch": partial(opencl_launching.rows, "pocl"),
    "intel-launch": partial(opencl_launching.rows, "intel"),
    "nvidia-opencl-launch": partial(opencl_launching.rows, "nvidia"),
}

# The suites whose speed-ups are averaged, with the target for that mean at the large sizes.
MEANS = {"cpu-wide": faster(2, "*"), "cuda-wide": faster(1, "cuda c*")}
