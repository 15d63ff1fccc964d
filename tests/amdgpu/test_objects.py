"""The target's objects link with the real comgr, agree with their plans, and hold the right instructions."""

import math
import re

import numpy as np
import pytest
from amdgpu.emulator import metadata

import polykern as pk
from polykern.compiler import build
from polykern.compiler.plan import Target
from polykern.compiler.targets.amdgpu import WAVES
from polykern.conformance.language import EXAMPLES, Example
from polykern.runtime.bundles import targets
from polykern.runtime.programs import elf
from polykern.spec import ImageFormat, Word

TARGETS = "gfx90a", "gfx942", "gfx1100", "gfx1100:wave64", "gfx1201", "gfx1201:wave64"
FLOATS = np.ones(256, np.float32)
# Others would make the runtime start a host thread or a heap for the kernel.
HARMLESS = re.compile("hidden_(block_count|group_size|remainder|global_offset|grid_dims|dynamic_lds_size)")


def variant(monkeypatch, example, target):
    monkeypatch.setattr(build, "explain", build.build)
    sizes = {"global_size": example.global_size, "local_size": example.local_size}
    return example.kernel.explain(*example.arguments, target=target, **sizes)


def instructions(function, target, *arguments, local_size=None, **options):
    kernel = pk.kernel(**options)(function)
    text = kernel.explain(*arguments, target=target, global_size=256, local_size=local_size)
    return " ".join(text.split("Assembly:")[1].split())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", EXAMPLES)
def test_every_kernel_links_and_agrees_with_its_plan(monkeypatch, linker, name, target):
    (image, plan, _), (processor, _, wave) = (
        variant(monkeypatch, EXAMPLES[name](), target),
        target.partition(":"),
    )
    assert plan.format == ImageFormat.AMDGPU_OBJECT
    told = metadata(linker.link(image, processor, name))
    assert (told["amdhsa.target"], told["amdhsa.version"]) == (f"amdgcn-amd-amdhsa--{processor}", [1, 2])
    (kernel,) = told["amdhsa.kernels"]
    words, hidden = kernel[".args"][: plan.words], kernel[".args"][plan.words :]
    assert [(word[".offset"], word[".size"]) for word in words] == [(8 * n, 8) for n in range(plan.words)]
    assert {word[".value_kind"] for word in words} == {"global_buffer", "by_value"}
    assert words[Word.FAULT_RECORD][".value_kind"] == "global_buffer"
    assert all(HARMLESS.match(argument[".value_kind"]) for argument in hidden)
    assert kernel[".name"] == plan.entry and not kernel[".uses_dynamic_stack"]
    assert kernel[".wavefront_size"] == (64 if wave or processor.startswith("gfx9") else 32)
    assert kernel[".group_segment_fixed_size"] + plan.scratch_bytes <= 64 << 10
    assert kernel[".max_flat_workgroup_size"] == math.prod(plan.local_size or [256])
    assert kernel.get(".reqd_workgroup_size") == (plan.local_size and [*plan.local_size[::-1], 1, 1][:3])


@pytest.mark.parametrize("target", ["gfx90a", "gfx1201"])
def test_a_kernel_in_pieces_does_too(monkeypatch, linker, in_pieces, target):
    test_every_kernel_links_and_agrees_with_its_plan(monkeypatch, linker, "atomic float16", target)


@pytest.mark.parametrize("processor", WAVES)
def test_every_processor_is_known_to_llvm_and_needs_no_library(monkeypatch, capfd, processor):
    file = elf.File(variant(monkeypatch, EXAMPLES["fault before a barrier"](), processor).image)
    assert metadata(file.data)["amdhsa.target"].endswith(processor)
    assert not [symbol for symbol in file.symbols if symbol.name and symbol.section == elf.UNDEFINED]
    assert not capfd.readouterr().err


@pytest.mark.parametrize("target", TARGETS)
def test_floats_follow_ieee_unless_told_otherwise(target):
    def quotient(x, out):
        i = pk.global_id(0)
        out[i] = np.sqrt(x[i]) / out[i]

    exact = instructions(quotient, target, FLOATS, FLOATS.copy())
    assert "v_div_fixup_f32" in exact
    assert "float_denorm_mode_32 3" in exact and "float_denorm_mode_16_64 3" in exact
    assert "v_div_fixup_f32" not in instructions(quotient, target, FLOATS, FLOATS.copy(), fastmath=True)


@pytest.mark.parametrize("target", TARGETS)
def test_a_product_is_rounded_to_float32_before_float16(target):
    def narrowed(x, scale, out):
        i = pk.global_id(0)
        out[i] = x[i] * x[i] if np.float16(np.float32(0) - scale) else 0

    text = instructions(narrowed, target, FLOATS, np.float32(2), FLOATS.astype(np.float16), strict=True)
    assert "cvt_f16_f32" in text and "_mix" not in text


@pytest.mark.parametrize("target", ["gfx90a", "gfx1100"])
def test_float_atomics_that_would_fail_on_host_memory_are_not_used(target):
    def total(x, out):
        x[pk.global_id(0)] = pk.atomic_add(out, pk.global_id(0) % 7, 1.5)

    text = instructions(total, target, FLOATS, FLOATS.copy())
    assert "global_atomic_cmpswap" in text and not re.search("global_atomic_add_f32", text)


@pytest.mark.parametrize(
    ("target", "barrier", "report"),
    [
        ("gfx942", r"ds_write_b32 .*s_waitcnt [^_]*lgkmcnt\(0\) s_barrier", "buffer_wbl2 sc0 sc1"),
        (
            "gfx1201",
            r"s_wait_\w*dscnt 0x0 s_barrier_signal .*global_inv scope:SCOPE_SE",
            "global_wb scope:SCOPE_SYS",
        ),
    ],
)
def test_barriers_order_memory_and_the_host_sees_a_whole_record(target, barrier, report):
    def exchange(x, places):
        tile = pk.local_array(256, np.float32)
        tile[pk.local_id(0)] = x[pk.global_id(0)]
        pk.barrier()
        x[pk.global_id(0)] = tile[places[pk.global_id(0)]]

    def gather(x, places):
        x[pk.global_id(0)] = places[places[pk.global_id(0)]]

    places = np.zeros(256, np.int32)
    text = instructions(exchange, target, FLOATS, places, local_size=256)
    assert re.search(barrier, text) and report in text
    assert report in instructions(gather, target, FLOATS, places)


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
def test_the_largest_arrays_compile(monkeypatch, linker, target):
    @pk.kernel
    def hungry(x, k):
        own, shared = pk.private_array(8192, np.int32), pk.local_array(1 << 18, np.int32)
        own[x[pk.global_id(0)]] = shared[k] = k
        pk.barrier()
        x[pk.global_id(0)] = own[k] + shared[x[k]]

    example = Example(hungry, (1024,), (np.zeros(1024, np.int32), 3), local_size=(1024,))
    image, plan, _ = variant(monkeypatch, example, target)
    (kernel,) = metadata(linker.link(image, target, "hungry"))["amdhsa.kernels"]
    assert kernel[".private_segment_fixed_size"] >= 32 << 10
    assert plan.scratch_bytes >= 1 << 20  # which the runtime refuses


@pytest.mark.parametrize(
    ("target", "local_size", "message"),
    [
        ("gfx803", 64, "cannot compile for gfx803: it knows gfx900"),
        ("gfx942:wave32", 64, "no waves of 32"),
        ("gfx942", 2048, "at most 1024 work-items"),
    ],
)
def test_what_llvm_cannot_do_is_refused(target, local_size, message):
    @pk.kernel
    def total(x):
        x[pk.global_id(0)] = pk.group_sum(1.0)

    with pytest.raises(pk.CompileError, match=message):
        total.explain(FLOATS, target=target, local_size=local_size)


def test_a_bundles_image_serves_only_its_own_processor():
    built = list(map(build.named_target, reversed(TARGETS)))
    assert list(map(targets.label, built)) == list(reversed(TARGETS))
    for processor, best in ("gfx1100", "gfx1100"), ("gfx1101", None):
        assert targets.best(built, Target("amdgpu", processor)) == (best and build.named_target(best))
    assert targets.best(built[:1], Target("amdgpu", "gfx1201")) == built[0]
