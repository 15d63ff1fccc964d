"""Makes the function of a seed, compares `pk.fuse` of it with NumPy, and shrinks it if it fails."""

import time
from typing import NamedTuple

import numpy as np

import polykern as pk
from polykern.spec import Feature
from tests.fuzz.harness import Difference
from tests.fuzz.search import Keeping
from tests.fuzz.tensor_writer import Writer
from tests.tensor.checking import host, on


class FunctionCase(NamedTuple):
    """A seed's function, which returns the values of these names."""

    seed: int
    writer: Writer
    results: tuple

    @classmethod
    def of(cls, device, seed, results=None):
        most = 300 if device.backend == "python" else 150_000
        writer = Writer(seed, most, Feature.FLOAT64 in device.info.features)
        return cls(seed, writer, results or tuple(value.name for value in writer.results))

    def values(self):
        """Those that the results need."""
        needed = set(self.results)
        for value in reversed(self.writer.values):
            needed.update(value.operands if value.name in needed else ())
        return {value.name: value for value in self.writer.values if value.name in needed}

    def source(self):
        lines = [
            f"def function({', '.join(name for name in self.values() if name in self.writer.arguments)}):"
        ]
        for name, value in self.values().items():
            about = f"{value.shape} {self._dtype(value)}"
            if value.text:
                lines.append(f"{name} = {value.text}  # {about}")
            else:
                layout = "packed" if name in self.writer.packed else self.writer.arguments[name].strides
                lines.append(f"# {name}: {about} {layout}")
        return "\n    ".join([*lines, f"return {', '.join(self.results)},\n"])

    def script(self, device):
        shown = "".join(f"# {line}\n" for line in self.source().splitlines())
        return (
            f"{shown}import polykern as pk\nfrom tests.fuzz.tensor_search import FunctionCase\n"
            f"device = pk.device({str(device)!r})\n"
            f"FunctionCase.of(device, {self.seed}, {self.results}).compare(device)\n"
        )

    def _dtype(self, value):
        return self.writer.half if value.typed.dtype == np.float16 else value.typed.dtype

    def compare(self, device):
        """Gives whether each kernel has a product."""
        exec(self.source(), namespace := {"np": np, "half": self.writer.half})
        fused, values, arguments = pk.fuse(namespace["function"]), self.values(), []
        for name in filter(values.__contains__, self.writer.arguments):
            array = self.writer.arguments[name]
            array = array if device.info.is_host and self.seed % 2 else on(device, array)
            arguments.append(pk.pack(array) if name in self.writer.packed else array)
        for name, result in zip(self.results, map(host, fused(*arguments)), strict=True):
            value = values[name]
            if (result.shape, result.dtype) != (value.shape, self._dtype(value)):
                raise Difference(f"the type differs: {name} is {result.shape} {result.dtype}")
            # The exact results are rounded too.
            is_right = np.abs(result.astype(float) - value.exact) <= value.error * (
                1 + (result.dtype == float)
            )
            if not is_right.all():
                at = tuple(map(int, np.argwhere(~is_right)[0]))
                raise Difference(
                    f"values differ: {(~is_right).sum()} of {name}, first at {at}: "
                    f"{result[at]}, not {value.exact[at]} ± {value.error[at]:.2g}"
                )
        kernels = (line for line in fused.explain(*arguments).splitlines() if line.startswith("def "))
        return ["product" in line for line in kernels]


class FunctionTrial(Keeping):
    """What `search.Trial` is to a kernel."""

    writer = Writer

    def __init__(self, device, seed, before=lambda case: None):
        self.device, self.seed, self.before = device, seed, before
        self.case, self.outcomes = FunctionCase.of(device, seed), []
        self._fails(self.case)

    def _compare(self, case):
        self.outcomes = case.compare(self.device)

    def shrink(self, seconds):
        """To the first value that fails as the only result, if any does."""
        deadline = time.monotonic() + seconds
        smaller = [
            self.case._replace(results=(name,)) for name, each in self.case.values().items() if each.text
        ]
        any(time.monotonic() < deadline and self._fails(case) for case in smaller)
        return self

    def report(self):
        """The failure, as a script with the error in a comment."""
        text = f"seed {self.seed}\n{type(self.error).__name__}: {self.error}"
        return "".join(f"# {line}\n" for line in text.splitlines()) + self.case.script(self.device)
