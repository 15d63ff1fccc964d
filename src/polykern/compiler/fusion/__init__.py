"""Making one kernel of several launches, in which each work-item does its part of each in turn.

`reach` says which bytes a launch's work-items touch, `runs` decides what may be fused, `joining` puts the
kernels end to end, and `forwarding` keeps what they hand on in registers.
"""
