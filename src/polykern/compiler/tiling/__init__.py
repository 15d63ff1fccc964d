"""Turns operations on tiles into loops that a *team* of threads or lanes shares.

`shapes` finds the values that are tiles, and `keeping` those that get memory. Every other one is computed
in each loop that needs it, which is what fuses element-wise operations. A `Team` writes the loops.
"""
