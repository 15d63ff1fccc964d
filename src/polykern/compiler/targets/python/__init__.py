"""The python target: the kernel's own syntax tree, instrumented, for CPython to run.

Variables, control flow and calls of helpers stay CPython's, so debuggers see the user's code. Each operation
and each merge becomes a call of a hook (`instrument`, `hooks`). The frontend's journal says which types it
met there (`instances`); the frontend reads that one operation again (`replay`), and the IR that this gives
runs as Python (`emitter`). So the language's meaning is written only once, in the frontend.
"""

from __future__ import annotations

from polykern.compiler import frontend, ir
from polykern.compiler.frontend.calls import call
from polykern.compiler.frontend.context import Context
from polykern.compiler.guards import ALWAYS
from polykern.compiler.ir.nodes import has_loops
from polykern.compiler.ir.operations import ATOMICS, COLLECTIVES
from polykern.compiler.plan import Plan, Variant
from polykern.compiler.script import Script
from polykern.compiler.signature import total_words
from polykern.compiler.targets.python import replay
from polykern.compiler.targets.python.instances import Reading
from polykern.compiler.targets.python.instrument import instrument
from polykern.compiler.trace import Trace
from polykern.spec import ImageFormat


def build(trace: Trace) -> Variant:
    """Indices are always checked: a debugger should find the access that `boundscheck=False` lets by."""
    context = Context(trace.signature, trace.options._replace(boundscheck=True), call)
    context.journal = []
    trace = frontend.trace(trace.function, context.signature, context.options, context)
    reading, kernel = Reading(trace, context.journal, context.as_large), trace.kernel
    reading.functions = instrument(reading)
    ops, loops = {value.op for value in ir.instructions(kernel.body)}, has_loops(kernel.body)
    script = Script(
        reading.functions[reading.root.frame.function],
        replay.arguments(reading.root),
        reading.root,
        trace.written,
        waits=bool(ops & COLLECTIVES or (loops and ops & ATOMICS)),
        fences="fence" in ops,
    )
    plan = Plan(
        ImageFormat.PYTHON,
        "",
        kernel.name,
        kernel.rank,
        total_words(trace.signature),
        ALWAYS,
        (),
        1,
        0,
        loops,
        kernel.local_size,
    )
    return Variant(b"", plan, script)
