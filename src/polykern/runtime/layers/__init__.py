"""`pk.layers`: code around every operation of every device, which costs nothing while it is off."""

from polykern.runtime.layers.hooks import Failure, Hook
from polykern.runtime.layers.leaks import Leak, Leaks
from polykern.runtime.layers.log import Log
from polykern.runtime.layers.profiling import Profile, Row, profile
from polykern.runtime.layers.stack import OPERATIONS, Call, Layer
from polykern.runtime.layers.tracing import Nvtx, Trace

__all__ = [
    "OPERATIONS",
    "Call",
    "Failure",
    "Hook",
    "Layer",
    "Leak",
    "Leaks",
    "Log",
    "Nvtx",
    "Profile",
    "Row",
    "Trace",
    "profile",
]
