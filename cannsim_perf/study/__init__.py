"""Runs and compares scenarios. Internal, but for what `cannsim_perf` exports."""
