"""Image codecs, files that are written whole, and the journal of an output folder."""
