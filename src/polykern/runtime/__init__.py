"""Devices, queues, arrays and launches. Nothing here knows a backend by name."""
