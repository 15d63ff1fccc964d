"""Runs one launch as several blocks, each of which holds only a window of each array.

`coordinates` recovers the index of each access, `reach` bounds those for a block's work-items, and `shifting`
makes the kernel for a block, in which ids, sizes and shapes are still those of the whole launch.
"""
