"""What OpenCL and Level Zero share: entries that take parameters one by one, and the groups that run them."""
