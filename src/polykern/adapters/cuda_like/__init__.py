"""The adapter for drivers that are shaped like CUDA's. A backend is an `Api`: names and numbers."""
