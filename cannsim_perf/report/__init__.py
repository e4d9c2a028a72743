"""Plots, exports and summaries. It reads results and traces only. Internal."""
