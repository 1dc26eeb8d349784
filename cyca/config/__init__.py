"""Options, settings, profiles and registries. Nothing here imports PyTorch."""
