"""The host's own cores.

`submit` generates the code that every launch goes through, and `pool` the code that shares a long launch
among the threads that `threads` starts. `layout` declares the memory that they have in common.
"""
