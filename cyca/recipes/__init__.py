"""One file for each recipe: its stages, and where their settings differ from the methods' own defaults."""
