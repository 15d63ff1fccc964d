"""Launches that XLA makes, through its foreign function interface."""
