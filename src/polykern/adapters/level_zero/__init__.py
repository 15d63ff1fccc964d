"""oneAPI Level Zero, for Intel's GPUs."""
