"""`pk.fuse`: a function of NumPy expressions, as a few kernels on tiles.

`traced` and `functions` record a call as `nodes`. After `rewriting`, `stages` divides those among kernels,
`source` writes each in the kernel language with the tiles that `choosing` picks, and a `plan` runs them.
"""
