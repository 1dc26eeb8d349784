"""Layers that Numba compiles for this processor. They take any size without preparation, and have no gradients."""
