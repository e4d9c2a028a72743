"""Turns a recorded graph into tasks of instructions, one pass a file. `pipeline` gives the order. Internal."""
