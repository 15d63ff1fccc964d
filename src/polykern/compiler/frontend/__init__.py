"""From a Python function to typed IR, by running its syntax tree on values that stand for run-time ones."""

from polykern.compiler.frontend.source import remember_source
from polykern.compiler.frontend.tracing import trace, trace_library_function

__all__ = ["remember_source", "trace", "trace_library_function"]
