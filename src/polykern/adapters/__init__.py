"""From image to execution: one module or package for each backend. Adapters never see IR."""
