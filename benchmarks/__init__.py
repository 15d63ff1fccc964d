"""polykern beside its peers: `python -m benchmarks --help`.

`kernels/` holds each kernel with its twins, `suites/` turns them and the overheads into rows, `peers.py`
drives each library, `harness.py` measures the rows and `report.py` prints them.
"""
