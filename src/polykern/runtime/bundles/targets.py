"""Whether code that was compiled for one target runs on another, and which of several runs best."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from polykern.compiler.plan import Target

_V3 = "cx16 sahf popcnt crc32 sse3 ssse3 sse4.1 sse4.2 avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
# The processors that stand for a set of features. Code for any other may use whatever LLVM knows it to have.
_IMPLIED = {
    "generic": "",
    "x86-64": "",
    "x86-64-v3": _V3,
    "x86-64-v4": f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl",
}
_NAMES = {"x86-64": "sse2", "x86-64-v3": "avx2", "x86-64-v4": "avx512"}


def _features(target: Target) -> set[str]:
    listed = {feature[1:] for feature in target.features.split(",") if feature.startswith("+")}
    return listed | set(_IMPLIED.get(target.processor, "").split())


def _system(target: Target) -> list[str]:
    """Its triple without the vendor."""
    parts = target.triple.split("-")
    return parts[:1] + parts[2:]


def _cpu_merit(built: Target, device: Target) -> int | None:
    needed, present = _features(built), _features(device._replace(processor=""))
    suits = built.processor in _IMPLIED or built.processor == device.processor
    return len(needed) if suits and _system(built) == _system(device) and needed <= present else None


def _ptx_merit(built: Target, device: Target) -> int | None:
    needed, present = (int(t.processor.removeprefix("sm_").rstrip("af")) for t in (built, device))
    if built.features:  # Those belong to one architecture.
        return needed + 1 if built == device else None
    return needed if needed <= present else None


def _amdgpu_merit(built: Target, device: Target) -> int | None:
    """Machine code runs on one processor, in waves of either size. The usual size is the better."""
    return int(not built.features) if built.processor == device.processor else None


def _portable_merit(built: Target, device: Target) -> int | None:
    needed = _features(built)
    return len(needed) if built.processor == device.processor and needed <= _features(device) else None


_MERITS: dict[str, Callable[[Target, Target], int | None]] = {
    "cpu": _cpu_merit,
    "ptx": _ptx_merit,
    "opencl_c": _portable_merit,
    "spirv": _portable_merit,
    "amdgpu": _amdgpu_merit,
}


def best(built: Iterable[Target], device: Target) -> Target | None:
    """For a kind of target that has no rule here, only the device's very own will do."""
    merit = _MERITS.get(device.name, lambda target, _: 0 if target == device else None)
    merits = {t: m for t in built if t.name == device.name and (m := merit(t, device)) is not None}
    return max(merits, key=merits.__getitem__, default=None)


def label(target: Target) -> str:
    """The name that `polykern build` has for it, or else its processor's."""
    if target.name == "amdgpu":
        return target.processor + target.features.replace("+wavefrontsize", ":wave")
    if target.name == "ptx":
        return target.processor + "a" * bool(target.features)
    if target.is_portable:
        return target.name.removesuffix("_c") + "_cpu" * (target.processor == "cpu")
    is_neon = target.processor == "generic" and target.triple.startswith("aarch64")
    return "neon" if is_neon else _NAMES.get(target.processor, target.processor)
