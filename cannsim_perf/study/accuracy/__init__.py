"""Holds the simulator against measured latencies: `predict` and `calibrate`."""
