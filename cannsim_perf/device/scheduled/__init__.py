"""Runs hand-scheduled kernels, whose instructions and flags arrive as their Python issues them."""
