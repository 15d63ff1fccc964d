"""Runs polykern beside the installed peers, checks every result, and prints times, ratios and targets.

The status is 1 if a result was wrong, a case failed or nothing ran; a missed target does not change it.
"""

from __future__ import annotations

import argparse
import fnmatch
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

from benchmarks import report
from benchmarks.harness import Address, Failure, Harness
from benchmarks.peers import PEERS
from benchmarks.suites import MEANS, SUITES


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _family(peer: str) -> str:
    return peer.partition(":")[0]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    choices = {
        "suites": list(SUITES),
        "cases": list({row.case: 0 for rows in SUITES.values() for row in rows("large")}),
        "peers": list(dict.fromkeys(map(_family, PEERS))),
    }
    for option, names in choices.items():
        text = f"names or patterns, out of: {' '.join(names)}"
        parser.add_argument(f"--{option}", nargs="+", default=["*"], metavar="NAME", help=text)
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"], default=["large", "small"])
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets (5)")
    parser.add_argument("--quick", action="store_true", help="one round at tiny sizes: does it all work?")
    options = parser.parse_args()
    for option, names in choices.items():
        for pattern in getattr(options, option):
            if not fnmatch.filter(names, pattern):
                parser.error(f"--{option}: nothing matches {pattern!r}; choose from {' '.join(names)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.quick:
        options.sizes, options.rounds = ["quick"], 1
    return options


def main() -> int:
    options = _options()
    rows = {
        Address(suite, scale, index): row
        for pattern in options.suites
        for suite in fnmatch.filter(SUITES, pattern)
        for scale in options.sizes
        for index, row in enumerate(SUITES[suite](scale))
        if _matches(row.case, options.cases)
    }
    needed = {contender.peer for row in rows.values() for contender in row.contenders}
    peers = [peer for peer in PEERS if peer in needed and _matches(_family(peer), options.peers)]
    lines, outcomes, by_suite = [], [], defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch, closing(Harness(peers, scratch)) as harness:
        print(report.machine(harness.descriptions), end="\n\n", flush=True)
        for address, row in rows.items():
            if results := harness.measure(address, row, options.rounds):
                print(report.details(address.suite, row, results), flush=True)
                outcomes += results.values()
                by_suite[address.suite, address.scale].append(results)
                lines += report.verdicts(
                    address.suite, row._replace(targets=()) if options.quick else row, results
                )
    if not outcomes:
        sys.exit("Nothing ran: none of the chosen peers is present for the chosen cases.")
    for (suite, scale), measured in by_suite.items():
        if suite in MEANS:
            lines += report.mean(suite, scale, MEANS[suite], measured)
    if lines:
        print(f"\n{report.table(lines)}")
    outcomes.append(harness.descriptions.get("polykern"))
    return any(isinstance(outcome, Failure) for outcome in outcomes)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
