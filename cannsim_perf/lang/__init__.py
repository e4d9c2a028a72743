"""The kernel language, which has PyPTO's names and records a graph. Internal: kernels import `pypto`."""
