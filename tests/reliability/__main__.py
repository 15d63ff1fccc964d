"""The long forms of the reliability tests. docs/reliability.md has the commands."""

import faulthandler
import itertools
import resource
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import typer

import polykern as pk

sys.path.insert(0, str(Path(__file__).parents[1]))
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def failures():
    """Fail each adapter operation of each workload in turn, in every way."""
    from reliability import failing

    total = Counter()
    for workload in failing.WORKLOADS:
        ways = itertools.product(failing.WAYS, failing.ROUTES)
        failed = sum((failing.sweep(workload, way, route) for way, route in ways), Counter())
        print(f"{workload.__name__}: {failed.total():,} failures survived", flush=True)
        total += failed
    print(f"{total.total():,} in all:", ", ".join(f"{name} {count}" for name, count in total.most_common()))


@app.command()
def soak(device: str = "cpu", launches: int = 10**7, threads: int = 8, seconds: float = float("inf")):
    """Launch, allocate, collect and replay from several threads, and show memory along the way."""
    from reliability.soak import soak

    print("  launches  seconds  resident MiB  Python objects  device bytes in use  with the pool")
    for launched, elapsed, resident, objects, used, held in soak(
        pk.device(device), launches, threads, 10, seconds
    ):
        print(
            f"{launched:10,} {elapsed:8.1f} {resident / 2**20:13.1f} {objects:15,} {used:20,} {held:14,}",
            flush=True,
        )


@app.command()
def parsers(inputs: int = 5000, seed: int = 0):
    """Give each parser so many damaged inputs, under a cap on memory and on the processor's time."""
    from reliability import parsers

    parsers.fuzz("linked object", range(1))  # Load what is large before the cap is set.
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    for limit, most in (
        (resource.RLIMIT_AS, pages * resource.getpagesize() + 2**31),
        (resource.RLIMIT_CPU, 120 + inputs // 4),
    ):
        resource.setrlimit(limit, (most, resource.getrlimit(limit)[1]))
    for name in parsers.BOMBS:
        print(f"{name}: {parsers.defuse(name)}", flush=True)
    total = Counter()
    for name in parsers.PARSERS:
        total += (outcomes := parsers.fuzz(name, range(seed, seed + inputs)))
        print(
            f"{name}:", ", ".join(f"{count:,} {what}" for what, count in sorted(outcomes.items())), flush=True
        )
    raise typer.Exit(bool(total.keys() - {"read", "refused"}))


@app.command()
def walls(kernels: int = 300, seed: int = 0):
    """Run the conformance kernels and so many random ones on the CPU, with arrays against guard pages."""
    from reliability import walls

    for name in walls.EXAMPLES:
        for at_end in True, False:
            walls.conformance_kernel(name, at_end)
    launches = sum(map(walls.random_kernel, range(seed, seed + kernels)))
    print(f"{len(walls.EXAMPLES)} conformance kernels, and {launches:,} launches of {kernels} random ones")


@app.command()
def exact(device: str = "gpu"):
    """For a memory checker: run the conformance kernels with each array in an allocation of its own size."""
    from polykern.conformance.language import EXAMPLES

    found = pk.device(device)
    with mock.patch("polykern.runtime.pool._size_class", lambda nbytes: max(nbytes, 1)):
        for make in EXAMPLES.values():
            make().check(found)
    print(f"{len(EXAMPLES)} conformance kernels are right on {found}")


faulthandler.enable()
app()
