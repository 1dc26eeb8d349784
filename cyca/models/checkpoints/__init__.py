"""cyca's file format, and recognising other people's files."""
