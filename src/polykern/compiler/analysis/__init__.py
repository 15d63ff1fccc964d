"""What can be learnt from IR without changing it."""
