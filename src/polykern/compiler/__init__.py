"""Python functions to images. Nothing here needs a device.

`frontend.trace` reads a function, and `build.build` compiles the result. They are apart so that a cache
hit, which needs only the trace's digest, imports no pass and no target.
"""
