"""A function's forward and backward, recorded once and run again in float64."""
