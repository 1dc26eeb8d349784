"""Sources of pseudo-labels for the target, one in each file."""
