"""Recognising a dataset by its content: which files are images, and what labels them."""
