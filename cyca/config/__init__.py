"""The types of options and settings. Nothing here imports PyTorch."""
