"""The micro-kernel for Intel's AMX: two by two of its tile registers hold sums, and the others operands."""

from __future__ import annotations

import itertools
import struct

from polykern.compiler.plan import Target
from polykern.compiler.targets.cpu_product.blocks import LINE_BYTES, Blocks, prefetch
from polykern.native.builder import F32, I8, I64, PTR, VOID, Function, Value, constant

TILE_ROWS = 16
ROWS, PANELS, DEPTH = 2 * TILE_ROWS, 2, 32

_LEAST_ROWS = 3  # fewer are sooner done in vectors
_LEFT, _RIGHT = 4, 6  # the first register of each operand
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[LINE_BYTES] * 8, *[TILE_ROWS] * 8)
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def is_offered(target: Target) -> bool:
    return target.has("amx-bf16") and target.has("amx-tile") and "linux" in target.triple


def start(f: Function, rows: Value) -> Value:
    """Whether to use AMX. Linux permits it when asked, unless a thread's signal stack is small."""
    name = f.address.ref.strip('@"')
    answer = f.module.data(f"{name}.answer", struct.pack("<q", 1), kind="internal global")
    with f.if_(f.compare("eq", f.load(I64, answer, ordering="monotonic"), 1), likely=False):
        f.store(_request(f), answer, ordering="monotonic")
    is_used = f.and_(
        f.compare("eq", f.load(I64, answer, ordering="monotonic"), 0), f.compare("sge", rows, _LEAST_ROWS)
    )
    with f.if_(is_used):
        f.call("llvm.x86.ldtilecfg", VOID, f.module.data(f"{name}.configuration", _CONFIGURATION))
    return is_used


def _request(f: Function) -> Value:
    """Through libc, since LLVM can assemble only for the machine that it runs on."""
    return f.call("syscall", I64, *(constant(I64, n) for n in (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)))


def finish(f: Function, is_used: Value) -> None:
    with f.if_(is_used):
        f.call("llvm.x86.tilerelease", VOID)


def _do(f: Function, name: str, *operands: int | Value) -> None:
    f.call(f"llvm.x86.{name}", VOID, *(constant(I8, o) if isinstance(o, int) else o for o in operands))


def multiply(f: Function, blocks: Blocks) -> None:
    with f.for_range(0, blocks.panels, PANELS) as panel, f.for_range(0, blocks.rows, ROWS) as row:
        for has_two in f.if_else(f.compare("sgt", f.sub(blocks.rows, row), TILE_ROWS), likely=True):
            _square(f, blocks, panel, row, 1 + has_two)


def _square(f: Function, blocks: Blocks, panel: Value, row: Value, height: int) -> None:
    a, b, *_ = blocks
    assert b.line_stride and b.ahead
    strip, stride = blocks.strip(f, panel, PANELS), constant(I64, 4 * blocks.stride)
    corner = f.offset(blocks.sums, f.add(f.mul(row, blocks.stride), f.mul(panel, TILE_ROWS)), F32)
    sums = {
        (r, p): f.offset(corner, TILE_ROWS * (r * blocks.stride + p), F32)
        for r, p in itertools.product(range(height), range(PANELS))
    }
    for is_first in f.if_else(blocks.is_first):
        for (r, p), address in sums.items():
            _do(f, "tilezero", 2 * r + p) if is_first else _do(f, "tileloadd64", 2 * r + p, address, stride)
    # A strip's first few squares share the fetching of what comes next.
    turn, share = f.binary("udiv", row, ROWS), 8
    ahead = f.select(f.compare("slt", turn, TILE_ROWS // share), b.ahead.line_stride, 0)
    skipped = f.mul(f.mul(turn, f.binary("udiv", blocks.words, TILE_ROWS // share)), ahead)
    coming = f.variable(PTR, f.offset(b.ahead.start, f.add(f.mul(panel, b.ahead.panel_stride), skipped)))
    with f.for_range(0, blocks.words, TILE_ROWS) as word:
        for r, p in sums:
            if not p:
                start = f.offset(a.start, f.add(f.mul(f.add(row, r * TILE_ROWS), a.stride), f.mul(word, 4)))
                _do(f, "tileloaddt164", _LEFT + r, start, a.stride)
            if not r:
                _do(
                    f,
                    "tileloadd64",
                    _RIGHT + p,
                    f.offset(strip[p], f.mul(word, b.line_stride)),
                    b.line_stride,
                )
            _do(f, "tdpbf16ps", 2 * r + p, _LEFT + r, _RIGHT + p)
        for _ in range(share):
            for p in range(PANELS):
                prefetch(f, f.offset(coming.get(), f.mul(b.ahead.panel_stride, p)))
            coming.set(f.offset(coming.get(), ahead))
    for (r, p), address in sums.items():
        _do(f, "tilestored64", 2 * r + p, address, stride)
