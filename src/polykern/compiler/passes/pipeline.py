"""The passes, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable

from polykern.compiler import ir
from polykern.compiler.ir.verifier import verify
from polykern.compiler.passes.combine_atomics import combine_atomics
from polykern.compiler.passes.count_from_zero import count_from_zero
from polykern.compiler.passes.distribute_rows import distribute_rows
from polykern.compiler.passes.flatten_branches import flatten_branches
from polykern.compiler.passes.fold_short_rows import fold_short_rows
from polykern.compiler.passes.fuse_products import fuse_products
from polykern.compiler.passes.halve_integers import halve_integers
from polykern.compiler.passes.hoist_invariants import hoist_invariants
from polykern.compiler.passes.hope_small import hope_small
from polykern.compiler.passes.inline_maths import inline_maths
from polykern.compiler.passes.lower_checks import lower_checks
from polykern.compiler.passes.lower_collectives import lower_collectives
from polykern.compiler.passes.lower_float_atomics import lower_float_atomics
from polykern.compiler.passes.lower_tiles import lower_tiles
from polykern.compiler.passes.merge_stores import merge_stores
from polykern.compiler.passes.narrow_integers import narrow_integers
from polykern.compiler.passes.order_dimensions import order_dimensions
from polykern.compiler.passes.promote_elements import promote_elements
from polykern.compiler.passes.prove_checks import prove_checks
from polykern.compiler.passes.relax_overflow import relax_overflow
from polykern.compiler.passes.remove_dead import remove_dead
from polykern.compiler.passes.reuse_loads import reuse_loads
from polykern.compiler.passes.settings import Settings
from polykern.compiler.passes.soften_halves import soften_halves
from polykern.compiler.passes.specialize_layout import specialize_layout
from polykern.compiler.passes.split_exits import split_exits
from polykern.compiler.passes.split_regions import split_regions
from polykern.compiler.passes.unroll_loops import unroll_loops
from polykern.compiler.passes.version_loops import version_loops
from polykern.compiler.passes.zero_arrays import zero_arrays

PIPELINE: tuple[Callable[[ir.Kernel, Settings], ir.Kernel], ...] = (
    relax_overflow,
    fold_short_rows,
    unroll_loops,
    specialize_layout,
    hope_small,
    prove_checks,
    lower_tiles,
    lower_collectives,
    order_dimensions,
    count_from_zero,
    narrow_integers,
    lower_checks,
    merge_stores,
    zero_arrays,
    reuse_loads,
    hoist_invariants,
    promote_elements,
    version_loops,
    combine_atomics,
    lower_float_atomics,
    fuse_products,
    distribute_rows,
    inline_maths,
    soften_halves,
    flatten_branches,
    halve_integers,
    split_exits,
    remove_dead,
    split_regions,
)


def run(kernel: ir.Kernel, settings: Settings) -> ir.Kernel:
    for step in PIPELINE:
        kernel = step(kernel, settings)
    verify(kernel)
    return kernel
