"""The stages that recipes are made of, and the one runner of recipes."""
