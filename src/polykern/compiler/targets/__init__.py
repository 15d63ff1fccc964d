"""From IR to an image. Each target is a module with `FORMAT`, `settings` and `compile`; see `interface`."""
