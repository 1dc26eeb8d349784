"""The fast paths of a generator."""
