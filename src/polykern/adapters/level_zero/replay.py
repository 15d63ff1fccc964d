"""The generated submit function of a recording.

It waits for the list whose turn it is, but no longer than the launches would take one by one. If the device
is further behind than that, the host has time to spare, and submits them so.
"""

from __future__ import annotations

from ctypes import sizeof

from polykern.adapters import statuses
from polykern.adapters.fields import Fields
from polykern.adapters.level_zero.api import Result
from polykern.adapters.level_zero.layout import TURNS, Replay, Shared, Turn
from polykern.adapters.level_zero.submit import call, is_absent, refuse_if
from polykern.adapters.recordings import Launch
from polykern.native.builder import I32, PTR, Module, constant


def generate() -> Module:
    module = Module()
    f = module.function("submit", I32, [PTR, PTR, PTR])
    replay, queue, one_by_one = Fields(f, Replay, f.parameters[0]), f.parameters[1], f.block()
    refuse_if(f, f.not_(Fields(f, Shared, replay["device"]).is_set("is_usable")), statuses.FORKED)
    f.jump_if(f.not_(replay.is_set("append_lists")), one_by_one)
    turn = Fields(f, Turn, f.offset(replay.address("turns"), f.mul(replay["next"], sizeof(Turn))))
    with f.if_(turn.is_set("is_queued")):
        status = f.call(replay["synchronize"], I32, turn["event"], replay["patience"])
        f.jump_if(f.compare("eq", status, Result.NOT_READY), one_by_one)
        refuse_if(f, f.compare("ne", status, 0), status)
        call(f, replay["reset"], turn["event"])
        turn["is_queued"] = 0
    lists, no_waits = (constant(I32, 1), turn.address("commands")), (constant(I32, 0), constant(PTR, 0))
    status = f.call(replay["append_lists"], I32, queue, *lists, turn["event"], *no_waits)
    with f.if_(f.compare("eq", status, 0), likely=True):
        turn["is_queued"] = 1
        replay["next"] = f.binary("urem", f.add(replay["next"], 1), TURNS)
        f.ret(0)
    refuse_if(f, f.not_(is_absent(f, status)), status)
    replay["append_lists"] = 0

    f.start(one_by_one)
    with f.for_range(0, replay["count"]) as index:
        launch = Fields(f, Launch, f.offset(replay["launches"], f.mul(index, sizeof(Launch))))
        call(f, launch["function"], launch["state"], queue, launch["words"])
    f.ret(0)
    return module
