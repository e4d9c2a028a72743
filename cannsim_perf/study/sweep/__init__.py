"""`sweep`: a scenario over a grid of settings."""
