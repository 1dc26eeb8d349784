"""Writing hard samples, and checking which transforms keep the classes apart."""
