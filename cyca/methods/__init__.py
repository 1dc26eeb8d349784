"""One file for each algorithm. Each is a step from a batch to named losses."""
