"""Generated code that replays a driver's graph, and that gives one of its nodes other parameters."""

from __future__ import annotations

from polykern.adapters.cuda_like.api import Api
from polykern.adapters.cuda_like.layout import Device, Edit, Graph, KernelNode
from polykern.adapters.cuda_like.submit import in_context
from polykern.adapters.fields import Fields
from polykern.native.builder import I32, I64, PTR, Module, constant


def generate(api: Api) -> Module:
    module = Module()
    _define_replay(module, api)
    _define_edit(module, api)
    return module


def _define_replay(module: Module, api: Api) -> None:
    """A submit function. A capturing stream takes no launch of a graph, so it is given a child graph."""
    f = module.function("replay", I32, [PTR, PTR, PTR])
    graph, stream, null = Fields(f, Graph, f.parameters[0]), f.parameters[1], constant(PTR, 0)
    with in_context(f, api, Fields(f, Device, graph["device"])) as status:
        capture, count = f.variable(I32, api.numbers.stream_capture_status_none), f.variable(I64, 0)
        parent, tails, node = (f.variable(PTR, 0) for _ in range(3))
        with f.if_(f.compare("ne", stream, 0)):
            results = capture.address, null, parent.address, tails.address, count.address
            f.call(graph["capture_info"], I32, stream, *results)  # If it fails, so does the launch.
        is_capturing = f.compare("eq", capture.get(), api.numbers.stream_capture_status_active)
        with f.if_(f.not_(is_capturing), likely=True):
            status.set(f.call(graph["launch_graph"], I32, graph["executable"], stream))
        with f.if_(is_capturing, likely=False):
            place = parent.get(), tails.get(), count.get()
            status.set(f.call(graph["add_child"], I32, node.address, *place, graph["template"]))
            with f.if_(f.compare("eq", status.get(), 0)):
                one, replace = constant(I64, 1), constant(I32, api.numbers.stream_set_capture_dependencies)
                status.set(f.call(graph["set_dependencies"], I32, stream, node.address, one, replace))
    f.ret(status.get())


def _define_edit(module: Module, api: Api) -> None:
    """It stands in for the driver's launch, with an `Edit` as the stream. It refuses a second part."""
    f = module.function("edit", I32, [PTR, *[I32] * 7, PTR, PTR, PTR])
    *launch, stream, parameters, extra = f.parameters
    edit, described = Fields(f, Edit, stream), Fields(f, KernelNode)
    for (name, *_), value in zip(KernelNode._fields_, (*launch, parameters, extra), strict=True):
        described[name] = value
    node = edit["node"]
    with f.if_(f.compare("eq", node, 0)):
        f.ret(api.numbers.error_invalid_value)
    edit["node"] = 0
    status = f.call(edit["update_executable"], I32, edit["executable"], node, described.base)
    with f.if_(f.compare("ne", status, 0)):
        f.ret(status)
    f.ret(f.call(edit["update_template"], I32, node, described.base))
