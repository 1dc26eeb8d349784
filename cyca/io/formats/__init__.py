"""File formats. Each module has `read(data, kind, as_stored)` and `write(image, kind)`."""
