"""How each library takes arrays, runs a twin and is timed. An object here exists only in its own process."""

from __future__ import annotations

import ctypes
import os
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from benchmarks.kernels.case import Twin

Run = Callable[[], object]
Size = tuple[int, ...]


class Library:
    """What a library that works on NumPy arrays and returns when it has finished needs."""

    description: str

    def upload(self, array: np.ndarray) -> Any:
        return array

    def download(self, array: Any) -> np.ndarray:
        return array

    def scalar(self, value: Any) -> Any:
        """Peers get 32-bit scalars, as a Python float would make their arithmetic float64."""
        return np.int32(value) if isinstance(value, int) else np.float32(value)

    def place(self, arguments: Sequence[Any]) -> list[Any]:
        return [self.upload(a) if isinstance(a, np.ndarray) else self.scalar(a) for a in arguments]

    def bind(self, twin: Twin, size: Size, arguments: Sequence[Any]) -> Run:
        """A call that runs the twin once on placed arguments."""
        raise NotImplementedError

    def finish(self) -> None:
        """Wait for what has been launched."""

    def seconds(self, run: Run, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            run()
        return time.perf_counter() - start

    def seconds_until_done(self, run: Run, count: int) -> float:
        """By the host's clock, from an idle device until it is idle again."""
        self.finish()
        start = time.perf_counter()
        for _ in range(count):
            run()
        self.finish()
        return time.perf_counter() - start


class NumPy(Library):
    description = np.__version__


class Polykern(Library):
    def __init__(self, selector: str, own_arrays: bool = False) -> None:
        import polykern

        self.pk, self.own_arrays = polykern, own_arrays
        self.device = polykern.device(selector)
        self.description = f"on {self.device.name}"

    def upload(self, array):
        return self.pk.asarray(array, device=self.device) if self.own_arrays else array

    def download(self, array):
        return array.numpy() if self.own_arrays else array

    def scalar(self, value):
        return value

    def bind(self, twin, size, arguments):
        groups = {"local_size": twin.local_size} if twin.local_size else {}
        return partial(twin.code.launch, twin.global_size(size), *arguments, **groups)

    def finish(self):
        self.device.default_queue.wait()


class TimedByEvents(Library):
    """A library whose launches return at once, so that the device's own clock must time them."""

    def record(self) -> Any:
        raise NotImplementedError

    def between(self, start: Any, end: Any) -> float:
        raise NotImplementedError

    def seconds(self, run, count):
        run()  # so that the clock starts on a busy device
        start = self.record()
        for _ in range(count):
            run()
        end = self.record()
        self.finish()
        return self.between(start, end)


class PolykernCuda(TimedByEvents, Polykern):
    def __init__(self) -> None:
        super().__init__("cuda", own_arrays=True)
        self.record = self.device.default_queue.record

    def between(self, start, end):
        return end.seconds_since(start)


class PolykernOpenCL(Polykern):
    """`queues` are others of the driver's, with their owners, that `finish` waits for."""

    def __init__(self, platform_name: str) -> None:
        import polykern

        named = [
            d for d in polykern.devices("opencl") if platform_name in d._adapter._found[d.index].identity
        ]
        if not named:
            raise LookupError(f"no device on an OpenCL platform named {platform_name}")
        super().__init__(str(named[0]), own_arrays=True)
        self.queues: dict[int, object] = {}

    def bind(self, twin, size, arguments):
        """A twin in OpenCL C is called as PyOpenCL's is, and rounded up to whole groups."""
        if twin.language == "polykern":
            return super().bind(twin, size, arguments)
        program = self.pk.Program.from_source(twin.code, self.device, options=twin.options.get("flags", ()))
        items, group = twin.global_size(size)[::-1], twin.local_size and twin.local_size[::-1]
        items = tuple(n + -n % side for n, side in zip(items, group, strict=True)) if group else items
        return partial(program.kernel("run").launch, items, *arguments, *size, local_size=group)

    seconds = Library.seconds_until_done

    def finish(self):
        super().finish()
        for queue in self.queues:
            self.device.open().context.wait(queue)


class Jax(Library):
    def __init__(self, platform: str) -> None:
        import jax

        self.jax, self.device = jax, jax.devices(platform)[0]
        self.description = f"{jax.__version__} on {self.device.device_kind}"

    def upload(self, array):
        return self.jax.device_put(array, self.device)


class Torch(TimedByEvents):
    """A twin is a function of `torch` and the arguments."""

    def __init__(self, device: str = "cuda") -> None:
        import torch

        self.torch, self.device = torch, device
        torch.zeros(1, device=device)
        self.description = f"{torch.__version__} on {device}"

    def upload(self, array):
        if array.dtype.name == "bfloat16":
            return self.upload(array.view(np.int16)).view(self.torch.bfloat16)
        return self.torch.from_numpy(array).to(self.device)

    def download(self, array):
        return (array.float() if array.dtype is self.torch.bfloat16 else array).cpu().numpy()

    def scalar(self, value):
        return value

    def bind(self, twin, size, arguments):
        return partial(twin.code, self.torch, *arguments)

    def finish(self):
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def seconds(self, run, count):
        return (super().seconds if self.device == "cuda" else self.seconds_until_done)(run, count)

    def record(self):
        return self.torch.cuda.current_stream().record_event(self.torch.cuda.Event(enable_timing=True))

    def between(self, start, end):
        return start.elapsed_time(end) / 1000


class PolykernOnTensors(Torch):
    def __init__(self, device: str) -> None:
        Polykern(device)
        super().__init__(device)
        self.description = f"with PyTorch {self.description}"


class Triton(Torch):
    def __init__(self) -> None:
        import triton

        super().__init__()
        self.description = triton.__version__


class Numba(Library):
    """A twin is a function of `numba` that returns the function to compile."""

    def __init__(self) -> None:
        import numba

        self.description = numba.__version__
        self.compiled = cache(lambda code, **options: numba.njit(code(numba), error_model="numpy", **options))

    def bind(self, twin, size, arguments):
        return partial(self.compiled(twin.code, **twin.options), *arguments)


class NumbaCuda(Library):
    """Only its arrays are used."""

    def __init__(self) -> None:
        import numba
        from numba import cuda

        cuda.current_context()
        self.cuda, self.description = cuda, numba.__version__


class Taichi(Library):
    """A twin is a function of `taichi` that returns a kernel. On the CPU it uses NumPy's arrays in place."""

    def __init__(self) -> None:
        import taichi

        taichi.init(arch=taichi.cpu, offline_cache=False, cpu_max_num_threads=cores())
        self.taichi, self.finish = taichi, taichi.sync
        self.description = ".".join(map(str, taichi.__version__))

    def bind(self, twin, size, arguments):
        return partial(twin.code(self.taichi), *arguments)


class Warp(Library):
    """A twin is a function of `warp` that returns a kernel."""

    def __init__(self) -> None:
        import warp

        warp.config.enable_backward = False
        self.warp, self.description = warp, warp.__version__

    def upload(self, array):
        return self.warp.array(array, device="cpu", copy=False)

    def download(self, array):
        return array.numpy()

    def bind(self, twin, size, arguments):
        kernel, shape = twin.code(self.warp), twin.global_size(size)
        return self.warp.launch(kernel, shape, arguments, device="cpu", record_cmd=True).launch


class OpenCL(Library):
    """A twin is the source of a kernel named `run`. It takes the arguments, then the size as ints."""

    def __init__(self, platform_name: str) -> None:
        import pyopencl as cl

        warnings.simplefilter("ignore", cl.CompilerWarning)
        platforms = [platform for platform in cl.get_platforms() if platform_name in platform.name]
        devices = [d for platform in platforms for d in platform.get_devices() if d.type & cl.device_type.CPU]
        if not devices:
            raise LookupError(f"no CPU device on an OpenCL platform named {platform_name}")
        self.cl, self.context = cl, cl.Context(devices[:1])
        self.queue = cl.CommandQueue(self.context)
        self.description = f"{devices[0].driver_version} through PyOpenCL {cl.VERSION_TEXT}"

    def upload(self, array):
        """NumPy's memory, with its huge pages, on a page boundary so that the driver need not copy it."""
        room = np.empty(array.nbytes + 4096, np.uint8)
        host = np.ndarray(array.shape, array.dtype, room, -room.ctypes.data % 4096)
        host[...] = array
        return self.cl.Buffer(self.context, self.cl.mem_flags.USE_HOST_PTR, hostbuf=host)

    def download(self, array):
        result = np.empty_like(array.hostbuf)
        self.cl.enqueue_copy(self.queue, result, array)
        return result

    def bind(self, twin, size, arguments):
        program = self.cl.Program(self.context, twin.code).build(twin.options.get("flags", []))
        kernel = self.cl.Kernel(program, "run")
        kernel.set_args(*arguments, *map(np.int32, size))
        sizes = twin.global_size(size)[::-1], twin.local_size and twin.local_size[::-1]

        def run(alive=arguments):
            self.cl.enqueue_nd_range_kernel(self.queue, kernel, *sizes)
            self.queue.finish()

        return run


class Dpctl(Library):
    """Python's binding of SYCL, over an OpenCL CPU device. Arrays are bytes in shared USM."""

    def __init__(self, platform_name: str) -> None:
        import dpctl
        import dpctl.memory

        devices = [d for d in dpctl.get_devices("opencl", "cpu") if platform_name in d.sycl_platform.name]
        if not devices or not devices[0].has_aspect_usm_shared_allocations:
            raise LookupError(f"no device with USM on an OpenCL platform named {platform_name}")
        self.queue = dpctl.SyclQueue(devices[0], property="in_order")
        self.finish, self.allocate = self.queue.wait, dpctl.memory.MemoryUSMShared
        self.description = dpctl.__version__

    def scalar(self, value):
        return ctypes.c_int(value) if isinstance(value, int) else ctypes.c_float(value)

    def upload(self, array):
        memory = self.allocate(array.nbytes, queue=self.queue)
        memory.copy_from_host(array.view(np.uint8))
        return memory

    def download(self, array):
        return array.copy_to_host()


class CuPy(TimedByEvents):
    """A twin is CUDA C, called as an OpenCL one is, and compiled by NVRTC with CuPy's default flags."""

    def __init__(self) -> None:
        import cupy

        self.cupy, self.download = cupy, cupy.asnumpy
        self.finish = cupy.cuda.Stream.null.synchronize
        self.kernel = cache(lambda source, name: cupy.RawKernel(source, name))
        name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        nvrtc, driver = cupy.cuda.nvrtc.getVersion(), cupy.cuda.runtime.driverGetVersion()
        self.description = f"{cupy.__version__} on {name}, NVRTC {nvrtc[0]}.{nvrtc[1]}, driver API {driver}"

    def upload(self, array):
        """Records go as their bytes."""
        return self.cupy.asarray(array.view(np.uint8) if array.dtype.names else array)

    def bind(self, twin, size, arguments):
        block = twin.local_size[::-1]
        grid = tuple(-(-n // b) for n, b in zip(twin.global_size(size)[::-1], block, strict=True))
        kernel = self.cupy.RawKernel(f'extern "C" {{{twin.code}}}', "run")
        return partial(kernel, grid, block, (*arguments, *map(np.int32, size)))

    def graph_of(self, run: Run) -> Run:
        """A call that launches a CUDA graph of the same work."""
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            run()
            graph = stream.end_capture()
        launch = partial(graph.launch, self.cupy.cuda.Stream.null)
        launch.arrays = run  # The graph has only their addresses.
        return launch

    def record(self):
        return self.cupy.cuda.get_current_stream().record()

    def between(self, start, end):
        return self.cupy.cuda.get_elapsed_time(start, end) / 1000


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()


class Peer(NamedTuple):
    """A process: the library in it, and its environment. `--peers` picks by the name before any colon."""

    open: Callable[[], Library]
    environment: Mapping[str, str] = {}


# The .icd file in Intel's wheel names a path that does not exist.
_INTEL_WHEEL = Path(sys.prefix, "lib", "libintelocl.so")

_JAX_ON_CPU = Peer(partial(Jax, "cpu"), {"JAX_PLATFORMS": "cpu"})
_JAX_ON_CUDA = Peer(partial(Jax, "cuda"), {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})
PEERS = {
    "polykern": Peer(partial(Polykern, "cpu")),
    "polykern:1-thread": Peer(partial(Polykern, "cpu"), {"POLYKERN_NUM_THREADS": "1"}),
    "polykern:arrays": Peer(partial(Polykern, "cpu", own_arrays=True)),
    "polykern:tensors": Peer(partial(PolykernOnTensors, "cpu")),
    "polykern:cuda": Peer(PolykernCuda),
    "polykern:cuda-tensors": Peer(partial(PolykernOnTensors, "cuda")),
    "polykern:jax": _JAX_ON_CPU,
    "polykern:cuda-jax": _JAX_ON_CUDA,
    "polykern:pocl": Peer(partial(PolykernOpenCL, "Portable Computing Language"), {"POCL_AFFINITY": "1"}),
    "polykern:intel": Peer(partial(PolykernOpenCL, "Intel(R) OpenCL'")),
    "polykern:nvidia": Peer(partial(PolykernOpenCL, "NVIDIA")),
    "numba": Peer(Numba),
    "numba:cuda": Peer(NumbaCuda),
    "intel": Peer(
        partial(OpenCL, "Intel"), {"OCL_ICD_VENDORS": str(_INTEL_WHEEL)} if _INTEL_WHEEL.exists() else {}
    ),
    "pocl": Peer(partial(OpenCL, "Portable Computing Language"), {"POCL_AFFINITY": "1"}),
    "dpctl:intel": Peer(partial(Dpctl, "Intel"), {"OCL_ICD_FILENAMES": str(_INTEL_WHEEL)}),
    "dpctl:pocl": Peer(partial(Dpctl, "Portable Computing Language"), {"POCL_AFFINITY": "1"}),
    "taichi": Peer(Taichi, {"TI_SKIP_VERSION_CHECK": "ON"}),
    "warp": Peer(Warp),
    "cupy": Peer(CuPy),
    "torch": Peer(Torch),
    "torch:cpu": Peer(partial(Torch, "cpu")),
    "inductor": Peer(partial(Torch, "cpu")),
    "jax": _JAX_ON_CUDA,
    "jax:cpu": _JAX_ON_CPU,
    "numpy": Peer(NumPy),
    "triton": Peer(Triton),
}


def cold_caches(folder: str) -> dict[str, str]:
    """The environment that keeps every library's cache in one folder, and turns the CUDA driver's off."""
    names = (
        "POLYKERN_CACHE_DIR NUMBA_CACHE_DIR CUPY_CACHE_DIR TRITON_CACHE_DIR POCL_CACHE_DIR WARP_CACHE_PATH"
        " TORCHINDUCTOR_CACHE_DIR"
    )
    folders = {name: os.path.join(folder, name) for name in names.split()}
    return {**folders, "CUDA_CACHE_DISABLE": "1", "PYOPENCL_NO_CACHE": "1"}
