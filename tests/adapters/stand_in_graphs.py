"""The stand-in drivers' stream capture and graphs.

A graph runs its nodes in the order that is furthest from the one in which they were added, so a missing
dependency shows.
"""

import ctypes
import threading
from functools import partial

from polykern.adapters.cuda_like.layout import KernelNode

INVALID_VALUE, ILLEGAL_STATE = 1, 401
UNSUPPORTED, INVALIDATED, ISOLATION, CAPTURED_EVENT = 900, 901, 905, 907
GLOBAL, RELAXED = 0, 2
_UNSAFE = {"allocate", "allocate_host", "free", "free_host", "query_event", "query_stream"}


def _words(address, count):
    return (ctypes.c_uint64 * count).from_address(address) if count else []


class Capture:
    def __init__(self, graph, mode):
        self.graph, self.mode, self.is_valid = graph, mode, True
        self.tails = (ctypes.c_uint64 * 0)()

    def follow(self, nodes):
        self.tails = (ctypes.c_uint64 * len(nodes))(*nodes)

    def spoil(self, status):
        self.is_valid = False
        return status


class Graphs:
    """`graphs` maps a graph, executable or not, to its nodes, and each of those to its work and what it
    follows. Work is a function of the stream."""

    def __init__(self):
        self.graphs, self.captures, self.captured_events, self.edges = {}, {}, {}, []
        self._modes = threading.local()

    def _under_capture(self, role, behaviour):
        def entry_point(*arguments):
            strict = [capture for capture in self.captures.values() if capture.mode == GLOBAL]
            if strict and role in _UNSAFE and getattr(self._modes, "mode", GLOBAL) != RELAXED:
                return strict[0].spoil(UNSUPPORTED)
            if role == "query_event" and (capture := self.captured_events.get(arguments[0])):
                return capture.spoil(CAPTURED_EVENT)
            if role == "record_event":
                self.captured_events[arguments[0]] = self.captures.get(arguments[1])
            if role == "stream_wait_event":
                own, theirs = self.captures.get(arguments[0]), self.captured_events.get(arguments[1])
                if theirs and theirs not in self.captures.values():
                    return INVALID_VALUE
                if own and own is not theirs:
                    return own.spoil(ISOLATION)
            if role == "query_stream" and (capture := self.captures.get(arguments[0])):
                return capture.spoil(UNSUPPORTED)
            if role in ("launch", "launch_cooperative") and (capture := self.captures.get(arguments[8])):
                capture.follow([self._add(capture.graph, self._frozen(behaviour, *arguments), capture.tails)])
                return 0 if capture.is_valid else INVALIDATED
            return behaviour(*arguments)

        return entry_point

    def _frozen(self, launch, *arguments):
        """A launch with a copy of its parameters."""
        head, (listed, *extra) = arguments[:8], arguments[9:]
        if listed:
            sizes = self._listed_sizes(head[0])
            values = map(ctypes.string_at, _words(listed, len(sizes)), sizes)
            words = list(map(ctypes.create_string_buffer, values))
            copy = (ctypes.c_uint64 * len(words))(*map(ctypes.addressof, words))
            tail = ctypes.addressof(copy), *extra
        else:
            copy = (ctypes.c_uint64 * 5)(*_words(extra[0], 5))
            size = ctypes.c_size_t.from_address(copy[3]).value
            words = ctypes.create_string_buffer(ctypes.string_at(copy[1], size)), ctypes.c_size_t(size)
            copy[1], copy[3] = map(ctypes.addressof, words)
            tail = 0, ctypes.addressof(copy)
        return lambda stream, alive=(words, copy): launch(*head, stream, *tail)

    def _add(self, graph, work, after):
        assert set(after) <= self.graphs[graph].keys() and len(set(after)) == len(after)
        self.graphs[graph][node := next(self._handles)] = work, tuple(after)
        return node

    def _run(self, nodes, stream):
        waiting = dict(nodes)
        while waiting:
            node = max(node for node, (_, after) in waiting.items() if not waiting.keys() & after)
            if status := waiting.pop(node)[0](stream):
                return status

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        given = ctypes.c_int.from_address(mode)
        given.value, self._modes.mode = getattr(self._modes, "mode", GLOBAL), given.value

    def _cuStreamBeginCapture_v2(self, stream, mode):
        if self.live.get(stream) != "stream" or stream in self.captures:
            return ILLEGAL_STATE
        self.graphs[graph := next(self._handles)] = {}
        self.captures[stream] = Capture(graph, mode)

    def _cuStreamEndCapture(self, stream, result):
        if not (capture := self.captures.pop(stream, None)):
            return ILLEGAL_STATE
        return self._make("graph", result, capture.graph) if capture.is_valid else INVALIDATED

    def _cuStreamIsCapturing(self, stream, result):
        capture = self.captures.get(stream)
        ctypes.c_int.from_address(result).value = 2 - capture.is_valid if capture else 0

    def _cuStreamGetCaptureInfo_v2(self, stream, status, number, graph, tails, count):
        self._cuStreamIsCapturing(stream, status)
        if capture := self.captures.get(stream):
            told = {graph: capture.graph, tails: ctypes.addressof(capture.tails), count: len(capture.tails)}
            for address in filter(None, told):
                _words(address, 1)[0] = told[address]

    def _cuStreamUpdateCaptureDependencies(self, stream, nodes, count, flags):
        capture = self.captures[stream]
        replaces = flags == self.numbers.stream_set_capture_dependencies
        capture.follow([*(() if replaces else capture.tails), *_words(nodes, count)])

    def _cuStreamUpdateCaptureDependencies_v2(self, stream, nodes, edges, count, flags):
        self.edges.append(ctypes.string_at(edges, 8 * count))
        self._cuStreamUpdateCaptureDependencies(stream, nodes, count, flags)

    def _cuGraphAddChildGraphNode(self, result, graph, after, count, child):
        work = partial(self._run, dict(self.graphs[child]))
        _words(result, 1)[0] = self._add(graph, work, list(_words(after, count)))

    def _cuGraphInstantiateWithFlags(self, result, graph, flags):
        self._make("executable", result)
        self.graphs[_words(result, 1)[0]] = dict(self.graphs[graph])

    def _cuGraphLaunch(self, executable, stream):
        if capture := self.captures.get(stream):
            return capture.spoil(UNSUPPORTED)
        is_live = self.live.get(executable) == "executable"
        return self._run(self.graphs[executable], stream) if is_live else INVALID_VALUE

    def _cuGraphExecKernelNodeSetParams(self, graph, node, address):
        described = KernelNode.from_address(address)
        *head, listed, extra = (getattr(described, name) or 0 for name, _ in KernelNode._fields_)
        work = self._frozen(self._cuLaunchKernel, *head, 0, listed, extra)
        self.graphs[graph][node] = work, self.graphs[graph][node][1]

    def _cuGraphKernelNodeSetParams(self, node, address):
        (graph,) = (g for g in self.graphs if node in self.graphs[g] and self.live.get(g) == "graph")
        return self._cuGraphExecKernelNodeSetParams(graph, node, address)

    def _cuGraphDestroy(self, graph):
        return self._unmake("graph", graph)

    def _cuGraphExecDestroy(self, executable):
        return self._unmake("executable", executable)
