"""Where the loader's calls arrive."""

import ctypes
import os
import sys

from polykern.adapters.level_zero.api import Result
from ze_driver import VIOLATION, commands, discovery, memory, modules, state

BEHAVIOURS = {
    name: function
    for module in (commands, discovery, memory, modules)
    for name, function in vars(module).items()
    if name.startswith("ze")
}

# A real driver never lets go of its caller's GIL, and the adapter counts on that. So the calls on a list
# never block, and the interpreter is asked not to switch threads of its own accord.
sys.setswitchinterval(2)


def offers(symbol, *_):
    return symbol not in state.settings.lacks


def enter(symbol, words, count, has_gil):
    state.calls[symbol] += 1
    if not has_gil:
        state.calls_without_gil.add(symbol)
    if symbol in state.settings.failures:
        return state.settings.failures[symbol]
    try:
        return BEHAVIOURS[symbol](*(ctypes.c_uint64 * count).from_address(words)) or 0
    except state.ViolationError as error:
        state.violations.append(f"{symbol}: {error}")
        os.write(2, f"{VIOLATION}: {symbol}: {error}\n".encode())
        return Result.ERROR_INVALID_ARGUMENT
