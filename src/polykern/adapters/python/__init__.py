"""The python backend: CPython runs one work-item at a time, so that debuggers work and races are found."""
