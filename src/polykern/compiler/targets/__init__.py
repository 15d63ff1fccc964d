"""From IR to an image. Each target is a module with `RUNS_GANGS`, `FORMAT` and `compile`; see `interface`."""
