"""Kernels and fused functions pickle by value, so that they run where their files and modules are missing.

`contents` writes the objects and `texts` their source. `parcels` joins the two, and opens each parcel once.
`kernels` has what is particular to a kernel.
"""
