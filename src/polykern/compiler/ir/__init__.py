"""The typed, structured SSA form that every kernel passes through. `nodes` describes it."""

from polykern.compiler.ir.builder import Builder
from polykern.compiler.ir.nodes import (
    FALSE,
    TRUE,
    Block,
    Buffer,
    If,
    Jump,
    Kernel,
    Loop,
    Scope,
    Statement,
    Value,
    constant,
    instructions,
    terminates,
    walk,
)
from polykern.compiler.ir.types import BOOL, F32, F64, I32, I64, U32, U64, VOID, Type

__all__ = [
    "BOOL",
    "F32",
    "F64",
    "FALSE",
    "I32",
    "I64",
    "TRUE",
    "U32",
    "U64",
    "VOID",
    "Block",
    "Buffer",
    "Builder",
    "If",
    "Jump",
    "Kernel",
    "Loop",
    "Scope",
    "Statement",
    "Type",
    "Value",
    "constant",
    "instructions",
    "terminates",
    "walk",
]
