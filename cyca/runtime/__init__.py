"""Devices, memory, threads, ranks and progress bars."""
