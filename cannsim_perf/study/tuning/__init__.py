"""`tune`: a search for the fastest tiles."""
