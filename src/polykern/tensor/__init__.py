"""`pk.fuse`: a function of NumPy expressions, as a few kernels on tiles.

`traced` and `functions` record a call as `nodes`. After `sweeping`, `folding`, `splitting` and `rewriting`,
`stages` divides those among kernels. `source` writes each in the kernel language with the tiles that
`choosing` picks, and a `plan` lists the launches, which `running` makes.
"""
