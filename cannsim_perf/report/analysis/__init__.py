"""Where the time of a run went, worked out from its trace."""
