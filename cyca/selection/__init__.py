"""Choosing between models without target labels."""
