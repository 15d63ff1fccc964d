"""A HIP stand-in that runs kernels: the optimized LLVM IR behind each code object, compiled for this CPU.

Arguments are placed as the real code object's metadata says. Work-items are greenlets, in waves, and AMD's
intrinsics are callbacks. That tests all of the target but LLVM's code generator.
"""

import ctypes
import itertools
import math
import re
import struct

import msgpack
from adapters.stand_in import INVALID_VALUE, HipStandIn, put
from greenlet import getcurrent, greenlet
from programs.driver import cubin_at

from polykern.adapters.hip import comgr
from polykern.compiler.plan import Target
from polykern.compiler.targets import amdgpu, gpu
from polykern.native import toolchain
from polykern.runtime.programs import amdgpu as code_objects

LOCAL_BYTES = 64 << 10
_FOR_THE_CPU = {
    r"(?m)^(target (triple|datalayout)|attributes #|declare .*@llvm\.(?!amdgcn)).*$": "",
    r',? addrspace\(\d\)|syncscope\("\w+"\)|amdgpu_kernel|protected| #\d+\b': "",
    r"@llvm\.amdgcn\.": "@emulated.",
    '"=v,0"': '"=r,0"',
    r"(@llvm\.[\w.]+?)\.p\d\.": r"\1.p0.",
}
_SOURCES = {}  # the IR of each object and code object


def metadata(data):
    (note,) = code_objects._metadata(code_objects.elf.File(data))
    return msgpack.unpackb(note)


def object_of(text, processor):
    """Any LLVM IR as a relocatable object."""
    machine = amdgpu._machine(Target("amdgpu", processor))
    source = str(module := amdgpu._optimized(text, machine))
    _SOURCES[data := machine.emit_object(module)] = source
    return data


class Emulator(HipStandIn):
    def __init__(self, processor):
        super().__init__()
        self.architecture, self.modules, self.errors = processor.encode(), {}, []
        self._local = ctypes.create_string_buffer(LOCAL_BYTES)
        self._callbacks = {
            "implicitarg.ptr": ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: self._hidden),
            "s.barrier": ctypes.CFUNCTYPE(None)(lambda: getcurrent().parent.switch("barrier")),
            "ds.bpermute": ctypes.CFUNCTYPE(*[ctypes.c_uint32] * 3)(
                lambda address, word: getcurrent().parent.switch((address, word))
            ),
        }
        for kind, axis in itertools.product(("workitem", "workgroup"), range(3)):
            self._callbacks[f"{kind}.id.{'xyz'[axis]}"] = ctypes.CFUNCTYPE(ctypes.c_uint32)(
                lambda kind=kind, axis=axis: self._ids[kind][axis]
            )

    def install(self, monkeypatch):
        """Note the IR from which each code object comes."""
        optimized, compiled, link, texts = gpu.optimized, gpu.compiled, comgr.Linker.link, []

        def noting(text, llvm, passes):
            texts[:] = [str(module := optimized(text, llvm, passes))]
            return module

        def remembered(data, text):
            _SOURCES[data] = text
            return data

        monkeypatch.setattr(gpu, "optimized", noting)
        monkeypatch.setattr(
            gpu, "compiled", lambda m, image, text: compiled(m, lambda: remembered(image(), *texts), text)
        )
        monkeypatch.setattr(
            comgr.Linker, "link", lambda s, data, *rest: remembered(link(s, data, *rest), _SOURCES[data])
        )
        return super().install(monkeypatch)

    def _status(self, symbol, run):
        """No exception passes through a callback, so the test is told by a failed call and by `errors`."""
        self.calls.clear()
        try:
            return super()._status(symbol, run)
        except Exception as error:
            self.errors.append(error)
            return INVALID_VALUE

    def _memory(self, kind, result, nbytes):
        status = super()._memory(kind, result, nbytes)
        return status or not ctypes.memset(ctypes.c_uint64.from_address(result).value, 0xA5, nbytes)

    def _hipModuleLoadDataEx(self, result, image, count, options, values):
        text = _SOURCES[data := cubin_at(image).data]
        for pattern, replacement in _FOR_THE_CPU.items():
            text = re.sub(pattern, replacement, text)
        (kernel,) = metadata(data)["amdhsa.kernels"]
        machine = toolchain.machine(*toolchain.host(), level=1)
        imports = {f"emulated.{n}": ctypes.cast(c, ctypes.c_void_p).value for n, c in self._callbacks.items()}
        imports["local_memory"] = ctypes.addressof(self._local)
        code = machine.emit_object(toolchain.optimized(text, machine, ()))
        self._make("module", result)
        module = ctypes.c_uint64.from_address(result).value
        self.modules[module] = kernel, toolchain.Library(code, [kernel[".name"]], imports)

    def _hipModuleUnload(self, module):
        del self.modules[module]

    def _hipModuleGetFunction(self, result, module, name):
        assert ctypes.string_at(name).decode() == self.modules[module][0][".name"]
        put(result, module)

    def _hipModuleGetGlobal(self, address, size, module, name):
        put(address, self.modules[module][1].find(ctypes.string_at(name).decode()))
        put(size, 4)

    def _hipFuncGetAttribute(self, result, attribute, function):
        is_local = attribute == self.numbers.func_attribute_shared_size_bytes
        key = ".group_segment_fixed_size" if is_local else ".max_flat_workgroup_size"
        put(result, self.modules[function][0][key], ctypes.c_int)

    def _listed_sizes(self, function):
        arguments = self.modules[function][0][".args"]
        return [each[".size"] for each in arguments if not each[".value_kind"].startswith("hidden_")]

    def _hipModuleLaunchKernel(self, function, gx, gy, gz, bx, by, bz, local_bytes, stream, listed, extra):
        (kernel, library), grid, block = self.modules[function], (gx, gy, gz), (bx, by, bz)
        assert tuple(kernel.get(".reqd_workgroup_size", block)) == block
        assert math.prod(block) <= kernel[".max_flat_workgroup_size"]
        assert local_bytes + kernel[".group_segment_fixed_size"] <= LOCAL_BYTES
        sizes = {f"hidden_block_count_{a}": n for a, n in zip("xyz", grid, strict=True)}
        sizes |= {f"hidden_group_size_{a}": n for a, n in zip("xyz", block, strict=True)}
        segment, given, end = ctypes.create_string_buffer(kernel[".kernarg_segment_size"]), [], 0
        for number, argument in enumerate(kernel[".args"]):
            kind, offset, size = (argument[key] for key in (".value_kind", ".offset", ".size"))
            if kind.startswith("hidden_"):
                segment[offset : offset + size] = sizes.get(kind, 0).to_bytes(size, "little")
                continue
            place = _word(extra + 8) + offset if extra else _word(listed + 8 * number)
            given.append(int.from_bytes(ctypes.string_at(place, size), "little"))
            end = offset + size
        assert not extra or end == _word(_word(extra + 24))
        self._hidden = ctypes.addressof(segment) + end + -end % 8
        entry = ctypes.PYFUNCTYPE(None, *[ctypes.c_uint64] * len(given))(library[kernel[".name"]])
        for group in _places(grid):
            ctypes.memset(self._local, 0xA5, LOCAL_BYTES)
            self._run_group(lambda _: entry(*given), group, block, kernel[".wavefront_size"])
            assert not self._local[local_bytes : local_bytes + 256].strip(b"\xa5")

    def _run_group(self, work, group, block, wave_size):
        """Each wave runs alone up to a barrier, which all work-items or none must reach."""
        items = [(greenlet(work), ids) for ids in _places(block)]
        waves = [items[first : first + wave_size] for first in range(0, len(items), wave_size)]
        reach = wave_size if self.architecture.startswith(b"gfx9") else 32
        while True:
            ends = {end for wave in reversed(waves) for end in self._run_wave(wave, group, reach)}
            if ends != {"barrier"}:
                assert ends == {None}, "only some work-items reached a barrier"
                return

    def _run_wave(self, wave, group, reach):
        states, answers = [None] * len(wave), dict.fromkeys(range(len(wave)))
        while answers:
            for lane, answer in answers.items():
                item, ids = wave[lane]
                self._ids = {"workgroup": group, "workitem": ids}
                states[lane] = item.switch(answer)
            active = {lane: state for lane, state in enumerate(states) if isinstance(state, tuple)}
            answers = {
                lane: active.get(lane - lane % reach + address // 4 % reach, (0, 0))[1]
                for lane, (address, _) in active.items()
            }
        return states


def _word(address):
    return struct.unpack("Q", ctypes.string_at(address, 8))[0]


def _places(shape):
    """x, y and z, with x the fastest."""
    return (place[::-1] for place in itertools.product(*map(range, reversed(shape))))
