"""polykern: write a kernel once in Python, and run it on the CPU or a GPU."""
